"""The `answer` reward: what a person accepts, what a policy might try, and the processes that run math-verify."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tinsmith.recipes.rl import algebra
from tinsmith.recipes.rl.answers import grade

TOWER = r"\boxed{9^{9^{9^9}}}"

# Each key is an expected answer, with replies that are right and replies that are wrong.
REPLIES = {
    "18": (
        [
            "18", "18.", "18.00", "$18", "18 dollars", "**18**", "+18", "- 18", "Eighteen", "x = 18", "36/2", "18th",
            "It is eighteen.", "She earns $18/day.", "The area is 18 m^2.", "The area is 18 cm².", "It is 18°C.",
            "So 18 (9 * 2).", "It is 18, not 17.", "Total - 18", "9 * 2 -> 18", "Week 3:18 pages", "At 18:00.",
            "After losing 3, 18 are left.", "So 36 / 2 = 2y / 2 or 18 = y.", "It makes 18 g of CO2.", "9*2=18\n18",
            "He makes **$18** in 7 days.", "9 * 2 = <<9*2=18>>18 tins", "It is 18 rings, or 18 years.", r"$18$",
            "#### 18\nThat fills 4 shelves.", "#### Step 1: add 4\nIt is 18.", "#### 1. Add up\nIt is 18.",
            "The answer is 18, since 9 pairs fill 3 rows.", "The answer is 18 tins for 3 shelves.",
            "Answer: 18\n3 left", "The answer is 9 * 2 = 18.", "Answer: 12 - 3 = 9 pairs. That is 18.",
            "The answer is that he has 18.", "**Final Answer:**\n18\nIt took 2 steps.",
            "<answer>18</answer> in 2 steps", "The answer is 5. Actually, 18.", r"\boxed{18} in 2 steps",
            r"\boxed{\$18}", r"\boxed{18\text{ tins}}", r"\boxed{\textbf{18}}", r"$\boxed 18$",
            r"\boxed{17}. That was a slip, so \boxed{18}", r"\boxed{18} \boxed{18}",
            r"\boxed{17} No, the answer is 18.", r"\boxed{18}. The answer is correct for 3 rows.", r"\boxed{n=18}",
            r"\boxed{\sqrt{324}}", r"\fbox{18}", "<think>17?</think>18", "Is it 17?</think>\n\n18",
            "The answer is:\n\\[\n18\n\\]\nfor 3 rows.", "The answer is 18 (3 rows of 6).",
            "The answer is 18, as 3 rows hold 6.", "The answer is about 18 in 3 rows.", "3 rows of 6 make 18!",
            "The answer is 3 rows of 6, so 18.", "1. 6 a row\n2. 18 in all", "It is $18 million.", "Step 1\n- 18 tins",
            "5\n+13\n---\n18", "6 * 3 = 18 rings, or 18 years",
        ],
        [
            "", "180", "1.8", "-18", "-$18", "$-18", "\N{MINUS SIGN}18", "negative 18", "18.4", "18.0000001", "1/18",
            "17 or 18", "17, 18", "16, 17, 18", "15 16 17 18", "16\n17\n18", "It is between 17 and 18.", "17, maybe 18",
            "It is not 18.", "It isn't 18.", "18 or more", "x > 18", "2^18", "20-18", "18x", r"$18\pi$", r"$\sqrt{18}$",
            "The answer is 18 or 19.", "The answer is 18, 19, 20", "The answer is not 18.", "The answer is 17. See 18.",
            r"\boxed{17} or \boxed{18}", r"$\boxed{17}$, $\boxed{18}$", r"\boxed{17, 18}", r"\boxed{17} after 18",
            r"\boxed{18}. No, it is \boxed{17}", r"\boxed{18 \text{ or } 19}", r"\boxed{x=17, x=18}", r"\boxed{} 18",
            r"\boxed{9+9}", r"\boxed{9 \times 2}", r"\boxed{\sum_{k=5}^{7} k}", r"\boxed{18t}", r"\boxed{18!}", "18/0",
            "<think>18", r"<think>\boxed{18}</think>", r"<think>\boxed{18}</think>17", "#### 17\n18", "18 and a half",
            r"\boxed{\text{not } 18}", "#### 17 #### 18", "The answer is 18 - 1.", "**17** or **18**",
            r"\boxed{x \ne 18}",
        ],
    ),
    "-5": (
        ["-$5", "$-5", "\N{MINUS SIGN}5", "It is -5.0", r"\boxed{-\$5}", "negative 5", r"\boxed{- 5}"],
        ["5", "8-5"],
    ),
    "5": (["5%", "5 cm", r"\boxed{5m}"], ["50%", "0.5", ".5", "5 1/2", "5e3"]),
    "0": (["0", "0.0", "zero"], ["", "0.0000001", r"\boxed{10^{-30}}"]),
    "1234.5": (["1,234.50", r"\boxed{1{,}234.5}", r"\boxed{1,\!234.5}", r"$1\,234.5$", "1.2345e3"], ["1,234", "234.5"]),
    "2,500,000": (["2.5 million", r"\boxed{2.5 \times 10^6}", "2 500 000", "25,00,000"], ["2.5", "2.5 billion"]),
    "3/4": (["0.75", ".75", "75%", "6/8", "¾", r"It is $\dfrac34$.", r"\boxed{3:4}"], ["4", "3", "0.8", "4/3", "-3/4"]),
    "1 1/2": (["1.5", "3/2", "1½", r"\boxed{1\frac{1}{2}}", "It takes 1 and 1/2 cups."], ["1/2", "11/2"]),
    r"\frac{1}{3}": (["0.333333", "0.3333333333333333", r"\boxed{0.\overline{3}}"], ["0.33", "0.3", "0.333334"]),
    r"50\%": (["50%", "50", "0.5", "50 percent"], ["5", "0.5%", "5000%"]),
    "5 cm": (["5", "5 centimetres", r"\boxed{5\,\mathrm{cm}}", "It is 5 in total."], ["5 kg", "It is 5 m.", "$5"]),
    "7 cents": ([r"We get $7 \text{ cents}$."], ["We get $7."]),
    "$40": (["40", "40 dollars"], ["40 cents", "€40"]),
    "x = 7": (["7", "So x = 7.", r"\boxed{x=7}", "It is 7 tins."], ["8", r"\boxed{y=7}", "6 or 7"]),
    "He has 3 + 4 = <<3+4=7>>7 boxes.\n#### 1,400": (["1400"], ["7"]),
    r"Halve $3$ to get $\boxed{\frac{3}{2}}$ for all 4.": (["1.5"], ["4", "3"]),
    r"The roots are $\boxed{2}$ and $\boxed{3}$.": ([r"\boxed{3, 2}", r"x = \boxed{2} or x = \boxed{3}"], ["3"]),
    "<think>Is it 4?</think>Add them. The answer is: 6": (["6"], ["4"]),
    "Tin": (
        [
            " tin.", "The answer is **Tin**.", '"Tin"', r"\boxed{\text{Tin}}", r"\boxed{Tin}", "#### Tin", "It's tin.",
            "<think>Lead?</think>\n\nTin", "Tin. It melts early.", "Tin, because it bends.", "Sure! The metal is tin.",
            "Tin is the metal that bends.", "They used **tin** for it. It bends.", "Answer: Tin (Sn)",
            "It is tin, not lead.", "#### Tin\nIt bends well.", "The metal is tin. It bends when it is warm.",
            "The metal is:\nTin", "Metal: tin", r"\boxed{Tin} The answer is clear.",
        ],
        [
            "not Tin", "It is not tin.", "It is not **tin**.", "niT", r"\boxed{niT}", r"\boxed{T \cdot i \cdot n}",
            "Tint", "Tin or lead", "Lead or tin", "Lead, iron, tin", "Tin. Lead. Iron.", "Tin\nLead",
            "**Lead** **Tin**", "<think>Tin", "The answer is lead. It is like tin.", "Tin. Or it is lead.",
            "It is lead. It is tin. It is iron.",
        ],
    ),
    "the Nile": (["Nile", "The longest river is the Nile."], ["The Blue Nile", "It is the Blue Nile."]),
    "St. Ives": (["st. ives", "The answer is St. Ives."], ["Ives"]),
    "J. R. Hale": (["It was written by J. R. Hale."], ["J. R. Vale"]),
    "salt and pepper": (["Salt and pepper."], ["salt"]),
    "Apollo 11": (["It was Apollo 11."], ["11", "Apollo 12"]),
    "C++": (["c++", "The answer is C++."], ["C"]),
    "H2O": (["It is H2O."], [r"\boxed{O2H}"]),
    "1990-05-01": (["The answer is 1990-05-01."], ["1984", "1990-01-05"]),
    "4:30": (["The answer is 4:30."], ["2:15"]),
    "北京": (["北京。", r"\boxed{北京}"], ["京北"]),
    "yes": (
        ["Yes.", "Yes, it does.", "**Yes**, since 3 < 4.", "Three is odd. So, yes."],
        ["No.", "Yes or no", "Yes, no"],
    ),
    "No": (["no", "No, it is not.", "The answer is no, it cannot."], ["Yes, there is no gap.", "on", "No idea"]),
    "B": (
        [
            "(B)", "b", "B.", "B) tin", "**B**", "The answer is (B).", "Answer: B", r"\boxed{\text{(B)}}", "I pick B.",
            "Option B", "B. Tin melts before A does.", "A is too hard. So it is B.",
            "The answer is B, since A is hard.", "A) too hard\nB) soft enough\nSo the best choice is B.",
            r"\boxed{\textbf{(B) } 12}", "A tin cup means B.",
        ],
        [
            "A", "A or B", "B or C", "A, B, C, D", "not B", "B is wrong.", "A) lead\nB) tin", "B. C. D.", "Bronze",
            "B\nC",
        ],
    ),
    r"\text{(A)}": (["A", "The answer is A because it bends."], ["A cup of tin.", "B"]),
    r"2\sqrt{3}": (
        ["2√3", "It is 2*sqrt(3).", r"So it is $\sqrt{12}$ units.", "So\n\\[\nh = 2\\sqrt3\n\\]", "3.464102"],
        ["3", "3.46", r"It is not $2\sqrt{3}$.", r"$\sqrt{2}$ or $2\sqrt{3}$"],
    ),
    "x^2 - 1": (["x² - 1", "x**2 - 1", r"The answer is \((x-1)(x+1)\).", "It is x^2 - 1 for any real number."], ["1"]),
    r"(-\infty, 3]": (["(-∞, 3]", "x ≤ 3", r"So $x \in (-\infty, 3]$."], ["3", "x < 3"]),
    "2, 5": (["2 and 5", "The roots are $5$ and $2$.", "x = 2 or x = 5"], ["5", "2, 5, 7"]),
}  # fmt: skip

# Each is an expected answer, another way to write it, and a near miss.
FORMULAS = [
    (r"\frac{\pi}{2}", r"\pi/2", r"\frac{\pi}{3}"),
    (r"\frac{\pi}{4}", r"\frac{\pi}{4} \text{ radians}", "0.785"),
    (r"\left( 4, \frac{\pi}{3} \right)", r"(4,\pi/3)", r"(\pi/3, 4)"),
    (r"(1,-2,5)", r"\left(1, -2, 5\right)", "(1,5,-2)"),
    (r"(3,1)", "(x,y) = (3,1)", "(1,3)"),
    (r"(10,200)", "(10, 200)", "10200"),
    (r"[-1, 6)", r"-1 \le x < 6", "[-1,6]"),
    (r"x \in [-3,4]", "[-3, 4]", "(-3,4)"),
    (r"(0,2) \cup (2,\infty)", r"(2,\infty)\cup(0,2)", r"(0,\infty)"),
    (r"\{1,2,4\}", r"\{4, 2, 1\}", r"\{1,2\}"),
    (r"-4,0,3", "3, -4, 0", "3, 4, 0"),
    (r"2 \pm \sqrt{7}", r"2+\sqrt7, 2-\sqrt7", r"2+\sqrt{7}"),
    (r"\frac{\sqrt{3}}{3}", r"\frac{1}{\sqrt3}", r"\sqrt{3}"),
    (r"\sqrt[3]{2}", "2^{1/3}", r"\sqrt{2}"),
    (r"4 - 7i", "-7i + 4", "4 + 7i"),
    (r"y = 3x + 2", "y = 2 + 3x", "y = 3x - 2"),
    (r"2x - y + 4z - 9 = 0", "2x - y + 4z = 9", "0"),
    (r"x^3+2x-5", "2x + x^{3} - 5", "x^3+2x+5"),
    (r"p - q", "-q + p", "q - p"),
    (r"3t", r"t \cdot 3", "3"),
    (r"2m", r"m \cdot 2", "2"),
    (r"2abc", "2cba", "2"),
    (r"\frac{a+b}{ab}", r"\frac1a + \frac1b", r"\frac{1}{ab}"),
    (r"\cot x", r"\frac{\cos x}{\sin x}", r"\tan x"),
    (r"\log_2 3", r"\frac{\ln 3}{\ln 2}", r"\log_3 2"),
    (r"e^{2}", "e^2", "2e"),
    (r"\infty", r"+\infty", r"-\infty"),
    (r"75^\circ", r"75 \text{ degrees}", r"75 \text{ radians}"),
    (r"\$12.40", "12.4", "12"),
    (r"11,\!111,\!100", "11111100", "100"),
    (r"-\frac{7}{25}", r"\frac{-7}{25}", r"\frac{7}{25}"),
    (r"\frac 59", "5/9", "59"),
    (r"12\frac{3}{5}", r"\frac{63}{5}", r"\frac{36}{5}"),
    (r".0000451", r"4.51 \times 10^{-5}", "0.000045"),
    (r"1024", "2^{10}", "2^{11}"),
    (r"2^{-99}", r"\frac{1}{2^{99}}", "2^{-98}"),
    (r"\frac{1}{2^{40}}", "2^{-40}", "0.0"),
    (r"341_5", "341_{5}", "341_6"),
    (r"96 \mbox{ inches}^2", "96", "69"),
    (r"20\pi \text{ cm}^2", r"20\pi", "20"),
    (r"\text{even}", "Even", r"\text{odd}"),
    (r"\text{no solution}", r"\text{No solution}", "0"),
    (
        r"\begin{pmatrix} 1/2 \\ -3 \end{pmatrix}",
        r"\begin{bmatrix}0.5\\-3\end{bmatrix}",
        r"\begin{pmatrix}-3\\1/2\end{pmatrix}",
    ),
]


@pytest.mark.parametrize("expected", REPLIES)
def test_a_reply_is_graded_as_a_person_would(expected):
    right, wrong = REPLIES[expected]
    assert [reply for reply in right if grade(reply, expected) != 1] == []
    assert [reply for reply in wrong if grade(reply, expected) != 0] == []


@pytest.mark.parametrize(("expected", "same", "other"), FORMULAS)
def test_formulas_are_compared_by_value(expected, same, other):
    for key in (expected, f"${expected}$", rf"It takes 2 steps to get $\boxed{{{expected}}}.$"):
        scores = [grade(rf"In 3 steps, \[ \boxed{{{said}}} \]", key) for said in (expected, same, other)]
        assert scores == [1, 1, 0], key
        assert [grade(f"The final answer is ${said}$.", key) for said in (same, other)] == [1, 0], key


@pytest.mark.parametrize(
    "piece", ["9", "1,", "1 ", " ", "\n", "{", "$", "*", "\\boxed{", "#### ", "<answer>", "answer is "]
)
def test_a_reply_that_repeats_itself_scores_nothing(piece):
    assert [grade(piece * 20_000, expected) for expected in ("7", "tin", "B", "x^2")] == [0] * 4


def test_threads_get_their_own_verdicts_beside_replies_that_exhaust_time_or_memory():
    cases = [(TOWER, "x^2"), (r"\boxed{\operatorname{ones}(99999,99999)}", "x^2")]
    cases += [(rf"\boxed{{\sqrt{{{n * n + n % 2}}}x}}", f"{n}x") for n in range(2, 22)]
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(lambda case: grade(*case), cases)) == [0, 0] + [1, 0] * 10


def test_a_reply_is_not_run_as_python(tmp_path):
    code = f"open({str(tmp_path / 'ran')!r},'w')"
    for form in ("%s", r"\text{%s}+1", r"\variable{%s}", r"\gcd(%s,2)", "x_{%s}", r"\{%s,2\}"):
        assert grade(rf"\boxed{{{form % code}}}", "x^2") == algebra.equivalent(form % code, "x^2") == 0
    assert not list(tmp_path.iterdir())


def test_a_checker_that_cannot_start_is_an_error_and_not_a_wrong_answer(tmp_path, monkeypatch):
    (tmp_path / "math_verify.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(RuntimeError, match="math-verify did not start"):
        algebra._Checker()


def test_a_script_without_a_main_guard_runs_once_and_leaves_no_process_when_killed(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys\n"
        "from tinsmith.recipes.rl.answers import grade\n"
        "print(grade('x + x', '2x'), 'sympy' in sys.modules, flush=True)\n"
        f"grade({TOWER!r}, 'x^2')\n"
    )
    with subprocess.Popen(
        [sys.executable, script], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        assert process.stdout.readline() == "1.0 False\n"
        (checker,) = psutil.Process(process.pid).children()
        while checker.status() != psutil.STATUS_RUNNING:
            pass
        process.kill()
        # The checker has the script's stderr, which therefore closes only when both are gone.
        assert "Traceback" not in process.communicate(timeout=60)[1]


@pytest.mark.slow
@pytest.mark.parametrize(("limit", "value"), [("SECONDS", 0.1), ("BYTES", 2**20)])
def test_on_other_systems_a_thread_enforces_the_limits(monkeypatch, limit, value):
    monkeypatch.setattr(algebra, "IS_LINUX", False)
    checker = algebra._Checker()
    assert checker.compare("x + x", "2x")
    monkeypatch.setattr(algebra.algebra_script, limit, value)
    assert not checker.compare("9^{9^{9^9}}", "x^2")
    assert checker.process.returncode == -signal.SIGKILL  # The process's own timer would have sent SIGPROF.
