"""How a run's rate and time left are written."""


def rate(seconds_per_step: float) -> str:
    return f"{seconds_per_step:,.1f} s/step" if seconds_per_step >= 1 else f"{1 / seconds_per_step:,.1f} steps/s"


def clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
