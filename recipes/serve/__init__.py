"""`steadyloop serve`: a local page for a trained model.

Each domain has a module of its name here, whose `build(page, ...)` lays out its page.
"""
