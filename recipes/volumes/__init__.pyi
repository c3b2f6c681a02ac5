from .config import Config as Config
from .segmenter import Segmenter as Segmenter
