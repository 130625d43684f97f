"""What a training run keeps of its episodes: metrics, trajectories, and rollouts for people to read."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from ...data.files import writing_rows
from ...envs.session import EnvError
from ...envs.trajectory import ENDINGS, ROLES, Trajectory, flatten, read_trajectories
from ...protocol.wire import printable
from ...types import Rollout
from ..parts import Loop, Metrics
from .scores import Groups, parse_rate, roles

LOST_STEPS = 3


def outcomes(episodes: Sequence[Trajectory]) -> Metrics:
    means = {
        "reward": fmean(episode.reward for episode in episodes),
        "success": fmean(episode.success for episode in episodes),
        "parse_rate": parse_rate(episodes),
    }
    means |= {f"reward/{role}": fmean(episode.sides[role].reward for episode in episodes) for role in roles(episodes)}
    return {name: mean for name, mean in means.items() if mean is not None}


def warn_of_mishaps(run: Loop, episodes: Sequence[Trajectory]) -> int:
    """Returns the number of episodes that broke, or in which the agent failed."""
    broken, failed = [each for each in episodes if each.broke], [each for each in episodes if each.ending == "failed"]
    for own, what in ((broken, "broke"), (failed, "failed on a reply")):
        if own:
            said = f"step {run.step}: {len(own)} episodes {what}, the first by: {own[0].error}\n{own[0].log}"
            run.report.say("\n".join(map(printable, said.strip().splitlines())), warning=True)
    return len(broken) + len(failed)


def keep(run: Loop, groups: Groups, logged: int) -> None:
    episodes = flatten(groups)
    counts = {role: sum(episode.count(role) for episode in episodes) for role in ROLES}
    run.log(outcomes(episodes) | {"turns": fmean(len(episode.turns) for episode in episodes)})
    run.log({f"share/{role}": count / max(sum(counts.values()), 1) for role, count in counts.items()})
    run.log({f"ended/{ending}": sum(episode.ending == ending for episode in episodes) for ending in ENDINGS})
    all_lost = warn_of_mishaps(run, episodes) == len(episodes)
    run.state["lost_steps"] = run.state.get("lost_steps", 0) + 1 if all_lost else 0
    if run.state["lost_steps"] >= LOST_STEPS:  # Going on would only use up the steps.
        run.save()
        raise EnvError(f"every episode of {LOST_STEPS} steps broke; once that is mended, the same command resumes")
    _write(run.config.out / "trajectories" / f"step-{run.step}.jsonl", episodes)
    shown = [(place, group) for place, group in enumerate(groups) if place * len(group) < logged]
    sides = [(place, side) for place, group in shown for episode in group for side in episode.sides.values()]
    if rollouts := [_rollout(side, f"{place} {side.role}".strip()) for place, side in sides]:
        run.report.log_rollouts(run.step, rollouts)


def first_held_out(run: Loop, latest: Sequence[Trajectory]) -> Sequence[Trajectory]:
    """The held-out episodes of step 0. A loss on fixed episodes measures the model, and not a change in its actions."""
    path = run.config.out / "trajectories" / "held-out.jsonl"
    if run.step:
        return read_trajectories(path)
    _write(path, latest)
    return latest


def _rollout(episode: Trajectory, group: str) -> Rollout:
    segments = [(each.role, each.text) for own in episode.sequences for each in own.segments if each.text]
    segments += [("warning", episode.error)] * bool(episode.error)
    return Rollout(segments, episode.reward, episode.scores, group, episode.weight_version)


def _write(path: Path, episodes: Sequence[Trajectory]) -> None:
    """Replaces any existing file, since a resumed run repeats the steps after its last checkpoint."""
    for stale in (path, path.with_name(f"{path.name}.partial")):
        stale.unlink(missing_ok=True)
    with writing_rows(path) as write:
        for episode in episodes:
            write(episode.as_row())
