"""What a loop has frozen or thawed since its set-up, which no state dict records.

Only the changes are saved, so an edit to the set-up itself still has its effect after a resume.
"""

from typing import Any

from toolkit.checkpoint.weights import Network

Switches = dict[str, dict[str, bool]]
"""The parameters' `requires_grad` and the layers' `training`, each by key."""


def _owners(network: Network) -> dict[str, dict[str, Any]]:
    return {"requires_grad": network.parameters(), "training": network.layers()}


def read_switches(network: Network) -> Switches:
    return {
        switch: {key: getattr(owner, switch) for key, owner in owners.items()}
        for switch, owners in _owners(network).items()
    }


def changed_switches(network: Network, initial: Switches) -> Switches:
    """Return the switches that differ from `initial`, or are not in it."""
    now = read_switches(network)
    changed = {
        switch: dict(sorted(values.items() - initial.get(switch, {}).items()))
        for switch, values in now.items()
    }
    was_frozen_whole = changed["requires_grad"] and not any(now["requires_grad"].values())
    if not (now["training"][""] or was_frozen_whole):
        del changed["training"]  # The save fell in a validation, whose mode will not last.
    return {switch: values for switch, values in changed.items() if values}


def set_switches(network: Network, changed: Switches) -> None:
    for switch, owners in _owners(network).items():
        for key in changed.get(switch, {}).keys() & owners.keys():
            setattr(owners[key], switch, changed[switch][key])
