from .config import Config as Config
from .inference import Segmenter as Segmenter
