from .data.frames import open_video as open_video
from .inference import Sighting as Sighting
from .inference import Tracker as Tracker
from .video_results import track_video as track_video
