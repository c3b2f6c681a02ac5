"""`steadyloop serve`: a local page for a trained model.

Each domain has a module of its name here, whose `PAGE` is a subclass of `page.Page`.
"""
