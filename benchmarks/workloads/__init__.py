"""Each workload hands the same work to its sides, checks that they did it, and states its figures and targets."""

from collections.abc import Callable

from ..results import Result
from ..suite import Suite
from . import cluster, control_plane, dashboard, decode, growth, overhead, recipes, scaling, tenants, training

SPEED: dict[str, Callable[[Suite], Result]] = {
    "rl-step": training.rl_step,
    "long-replies": training.long_replies,
    "tinker-sdk": training.tinker_sdk,
    "sft": training.sft,
    "dpo": recipes.dpo,
    "async-rl": recipes.async_rl,
    "echo": recipes.echo,
    "decode": decode.decode,
    "decode-one": decode.decode_one,
    "tenants": tenants.tenants,
    "overhead": overhead.overhead,
}
MODELS: dict[str, Callable[[Suite], Result]] = {
    "hybrid-rl-step": training.hybrid_rl_step,
    "hybrid-decode": decode.hybrid_decode,
    "moe-sft": training.moe_sft,
}
GROWTH: dict[str, Callable[[Suite], Result]] = {
    "many-datums": growth.many_datums,
    "long-datum": growth.long_datum,
    "long-neighbour": growth.long_neighbour,
    "split-requests": growth.split_requests,
    "open-runs": growth.open_runs,
    "samplers": growth.samplers,
    "ppo-memory": recipes.ppo_memory,
}
CLUSTER: dict[str, Callable[[Suite], Result]] = {
    "failover": cluster.failover,
    "cluster-overhead": cluster.overhead,
    "waiting": cluster.waiting,
    "burst": cluster.burst,
    "soak": cluster.soak,
}
SCALING: dict[str, Callable[[Suite], Result]] = {
    "ranks": scaling.ranks,
    "data-ranks": scaling.data_ranks,
    "sampler-pool": scaling.sampler_pool,
    "plan": scaling.plan,
    "control-plane": control_plane.control_plane,
}
WORKLOADS = SPEED | MODELS | GROWTH | CLUSTER | SCALING | {"dashboard": dashboard.dashboard}
GROUPS = {
    "speed": list(SPEED),
    "models": list(MODELS),
    "growth": list(GROWTH),
    "all": [*SPEED, *MODELS, *GROWTH],
    "cluster": list(CLUSTER),
}
