"""An environment whose answers can be looked up. Its splits share their openings."""

from tests.sdk.agents.worlds import Heard, Say
from tinsmith.envs.worlds import Criterion, Rubric, World


class Lockers(World):
    action_type, observation_type, max_steps = Say, Heard, 1
    is_down = False

    def __init__(self):
        super().__init__(Rubric(Criterion("code", lambda action, _: action.text == str(self.locker * 7))))

    def begin(self, chance, split, difficulty):
        self.require_up()
        self.locker = chance.randrange(30)
        return f"ask locker n{self.locker}"

    def act(self, action):
        self.require_up()
        return Heard(heard="ok")

    def require_up(self):
        if self.is_down:
            raise RuntimeError("it is down")
