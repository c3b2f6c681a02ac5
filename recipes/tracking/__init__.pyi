from .inference import Sighting as Sighting
from .inference import Tracker as Tracker
