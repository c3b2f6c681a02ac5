from .inference import Policy as Policy
