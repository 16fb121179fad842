"""Whether a server's settings make it fit to hold runs. Managed servers leave some out, which alone is no fault."""

import re
from collections.abc import Mapping

from flarestep.core.values._errors import InvalidInputError
from flarestep.runtime.stores._fitness import could_lose_writes

SETTINGS = ("appendonly", "appendfsync", "no-appendfsync-on-rewrite", "maxmemory-policy")
_OLDEST_MAJOR_VERSION = 7
_DURABLE = {"appendonly": "yes", "appendfsync": "always", "no-appendfsync-on-rewrite": "no"}
_NEEDS_REPLICAS = "min_slaves_good_slaves"  # in INFO only while min-replicas-to-write is in force


def read_info(reply: str | None) -> dict[str, str]:
    return dict(re.findall(r"(?m)^(\w+):(.*?)\r?$", reply or ""))


def count_replicas(info: Mapping[str, str]) -> int:
    """How many must have a write. A backup in the making is listed too, and never comes online."""
    online = sum(re.fullmatch(r"slave\d+", name) is not None and "state=online" in info[name] for name in info)
    return max(online, int(_NEEDS_REPLICAS in info))  # the last may have left since the write was made


def inspect(address: str, info: Mapping[str, str], config: Mapping[str, str], *, accept_data_loss: bool) -> list[str]:
    """Refuse a server that is seen to be unfit. Returns the settings that matter and could not be seen."""
    major = (version := info.get("redis_version", "")).partition(".")[0]
    if major.isdigit() and int(major) < _OLDEST_MAJOR_VERSION:
        raise InvalidInputError(
            f"Redis at {address} is version {version}. Upgrade it to {_OLDEST_MAJOR_VERSION}.0 or later."
        )
    # The volatile policies evict only keys that expire, and none of ours that holds a run does.
    policy = info.get("maxmemory_policy") or config.get("maxmemory-policy")
    if policy and policy != "noeviction" and not policy.startswith("volatile-"):
        raise InvalidInputError(
            f"Redis at {address} could evict runs: its maxmemory-policy is {policy}. "
            "Set maxmemory-policy to noeviction."
        )
    unseen = [] if policy else ["maxmemory-policy noeviction"]
    if accept_data_loss:
        return unseen
    seen = dict(config)
    if "aof_enabled" in info and info.get("loading") != "1":  # while it loads its log, it reports that it keeps none
        seen["appendonly"] = "yes" if info["aof_enabled"] == "1" else "no"
    if wrong := [name for name, wanted in _DURABLE.items() if seen.get(name, wanted) != wanted]:
        found = " and ".join(f"{name} {seen[name]}" for name in wrong)
        wanted = " and ".join(f"{name} {_DURABLE[name]}" for name in wrong)
        raise could_lose_writes(f"Redis at {address} has {found}, so a crash", f"Set {wanted}")
    # Once cut off from its replicas it would look like a server on its own.
    if count_replicas(info) and _NEEDS_REPLICAS not in info:
        raise could_lose_writes(
            f"Redis at {address} has replicas but would take writes without them, so a failover",
            "Set min-replicas-to-write 1 on it and on each replica",
        )
    return unseen + [f"{name} {wanted}" for name, wanted in _DURABLE.items() if name not in seen]
