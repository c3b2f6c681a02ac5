from .trained import Policy as Policy
