"""What a training run keeps of its episodes: metrics, trajectories, and rollouts for people to read."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from ...chat import read_messages, read_tools
from ...chat.segments import Segments, of_call, of_prompt, of_turn
from ...data.files import writing_rows
from ...envs.calls import call_text
from ...envs.session import EnvError
from ...envs.trajectory import ENDINGS, ROLES, Segment, Trajectory, flatten, read_trajectories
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
    if rollouts := [rollout(side, f"{place} {side.role}".strip()) for place, side in sides]:
        run.report.log_rollouts(run.step, rollouts)


def first_held_out(run: Loop, latest: Sequence[Trajectory]) -> Sequence[Trajectory]:
    """The held-out episodes of step 0. A loss on fixed episodes measures the model, and not a change in its actions."""
    path = run.config.out / "trajectories" / "held-out.jsonl"
    if run.step:
        return read_trajectories(path)
    _write(path, latest)
    return latest


def rollout(episode: Trajectory, group: str) -> Rollout:
    segments = [segment for own in episode.sequences for segment in own.segments]
    replies = [segment.parts for segment in segments if segment.role == "action"]
    shown = _as_chat(episode, replies) if episode.messages and replies else _as_written(episode, segments)
    shown += [("warning", episode.error)] * bool(episode.error)
    return Rollout(shown, episode.reward, episode.scores, group, episode.weight_version)


def _as_chat(episode: Trajectory, replies: Sequence[Segments]) -> Segments:
    """A native chat is shown once, though its tokens repeat it wherever the template rewrites earlier turns."""
    messages, shown = read_messages(episode.messages, knows_role=bool), Segments()
    for reply in reversed(replies):
        while (last := messages.pop())["role"] != "assistant":
            shown[:0] = of_turn(last)
        shown[:0] = reply
    return of_prompt(messages, read_tools(episode.tools)) + shown


def _as_written(episode: Trajectory, segments: Sequence[Segment]) -> Segments:
    """Where an environment's adapter found a call in a reply, the output that follows is that tool's result."""
    actions, shown, called = (turn.action or {} for turn in episode.turns), Segments(), False
    for segment in segments:
        role = "tool_result" if called and segment.role == "env_output" else segment.role
        parts = segment.parts or [(role, segment.text)] * bool(segment.text)
        if segment.role == "action" and (called := (action := next(actions, {})).get("type") == "call_tool"):
            call = action.get("tool_name", ""), action.get("arguments", {})
            parts = [part for part in parts if part != ("action", call_text(*call))] + [of_call(*call)]
        shown += parts
    return shown


def _write(path: Path, episodes: Sequence[Trajectory]) -> None:
    """Replaces any existing file, since a resumed run repeats the steps after its last checkpoint."""
    for stale in (path, path.with_name(f"{path.name}.partial")):
        stale.unlink(missing_ok=True)
    with writing_rows(path) as write:
        for episode in episodes:
            write(episode.as_row())
