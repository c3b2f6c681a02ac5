"""`steadyloop serve`."""

import argparse
from typing import Any

from recipes.domains import find_domain
from recipes.inpainting.commands import add_generator_flag
from recipes.rl.commands import add_encoder_flag
from recipes.serve import server
from toolkit import require
from toolkit.config import MODEL_HELP

# The flags that only one domain's models take.
_OPTIONS = {
    "generator_factory": "inpainting",
    "env": "rl",
    "network.encoder": "rl",
    "config": "volumes",
}


def add_serve(commands: Any) -> None:
    parser = commands.add_parser("serve", help="try a model on a local web page")
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("--host", default="127.0.0.1", help="(default: 127.0.0.1, this machine)")
    parser.add_argument("--port", type=int, help="(default: the first free one from 7860)")
    parser.add_argument("--env", help="a policy's environment, as for `play`")
    parser.add_argument("-c", "--config", help="an original segmenter's settings, as for `segment`")
    add_generator_flag(parser)
    add_encoder_flag(parser)
    parser.set_defaults(run=_serve)


def _serve(arguments: argparse.Namespace) -> None:
    server.check(arguments.host, arguments.port)
    _, domain = find_domain(arguments.model)
    options = {name: value for name in _OPTIONS if (value := getattr(arguments, name))}
    for name in options:
        flag = name.replace("_", ".")
        require(_OPTIONS[name] == domain, f"{arguments.model} is a model that takes no --{flag}")
    server.serve(arguments.model, domain, arguments.host, arguments.port, **options)
