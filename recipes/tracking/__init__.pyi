from .online import Sighting as Sighting
from .online import Tracker as Tracker
