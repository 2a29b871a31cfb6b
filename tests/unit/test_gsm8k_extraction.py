"""The final number of answers in the styles that models write. The texts are made up."""

from decimal import Decimal

import pytest

from mxfp8_evals.accuracy.extraction import final_number

MARKS = [
    ("3 + 4 = 7\n#### 7\nThat took 2 steps", "7"),
    ("#### **-$5**", "-5"),
    ("**#### 18**\nThat took 2 steps", "18"),
    ("####18", "18"),
    ("####\n18\nThat took 2 steps", "18"),
    ("#### 18.\nThat took 2 steps", "18"),
    ("#### 18 eggs in 2 days", "18"),
    ("#### 18. That took 2 steps", "18"),
    ("#### 9 + 9 = 18", "18"),
    ("#### <<9*2=18>>18", "18"),
    ("#### 18\r\nThat took 2 steps\r\n", "18"),
    ("The answer is \\boxed{5}\n#### 18", "18"),
]
HEADINGS = [
    ("#### 1. Add them\n9 + 9 = 18\n\n#### 18", "18"),
    ("#### 1. Add them\n9 + 9 = 18\n\n#### 18 eggs", "18"),
    ("#### 1. Add them\n4 + 5 = 9\n#### 2. Double it\nShe has 18 eggs.", "18"),
    ("#### **1) Add them**\nShe has 18 eggs.", "18"),
    ("#### 1. **Add them**\nShe has 18 eggs.", "18"),
    ("#### 1.2 Add them\nShe has 18 eggs.", "18"),
    ("#### 2nd day\nShe has 18 eggs.", "18"),
    ("#### 2 boxes of eggs\n2 * 9 = 18\n#### 18", "18"),
    ("#### 2 boxes of eggs\nShe has 2 * 9 = 18 eggs.", "18"),
    ("#### 1.\nAdd them: 9 + 9\n#### 18", "18"),
    ("#### Step 1: Add them\nShe has 18 eggs.", "18"),
    ("### Final Answer\n**18** eggs in 2 days", "18"),
]
STATEMENTS = [
    ("The answer is 18. That took 2 steps.", "18"),
    ("**Answer:** $18 for 2 days", "18"),
    ("**Final Answer**: 18\n\nCheck: 18 / 2 = 9", "18"),
    ("The answer is 17. No, the final answer is: 18", "18"),
    ("Answer: 9 eggs are left.\nShe sells them for 9 * 2 = 18 dollars.", "18"),
    ("The answer is 9 + 9 = 18.", "18"),
    ("The answer is 18, since 18 / 2 = 9.", "18"),
    ("She makes **$18** in 2 days.", "18"),
    ("**Step 2:** she makes 18.", "18"),
    ("She has 18 because 9 and 9 make it.", "18"),
    ("<answer>18</answer> in 2 steps", "18"),
]
LATEX = [
    (r"\boxed{70{,}000}", "70000"),
    (r"$\boxed{\$70,\!000}$ in 2 years", "70000"),
    (r"\[ \boxed{70\,000 \text{ dollars}} \]", "70000"),
    (r"\boxed{\textbf{18}} in 2 days", "18"),
    (r"\boxed{\text{\textbf{18} eggs}} in 2 days", "18"),
    (r"\boxed{x = -18}", "-18"),
    (r"\boxed{17}, no, \boxed{18}. It goes in \boxed{}.", "18"),
    (r"\boxed{25\%}", "25"),
    (r"\boxed{\dfrac{3}{4}}", "0.75"),
    (r"\boxed{-\frac{3}{4}}", "-0.75"),
    (r"\boxed{2\frac12}", "2.5"),
    (r"\boxed{7 \times 10^{4}}", "70000"),
    (r"It is \(18 \, \text{m}^{2}\).", "18"),
    (r"It is \( \mathbf{18} \) in 2 days.", "18"),
]
NUMERALS = [
    ("She pays $1,200.00.", "1200"),
    ("She pays €1\N{NARROW NO-BREAK SPACE}200\N{NARROW NO-BREAK SPACE}000.", "1200000"),
    ("She pays 70 000 francs.", "70000"),
    ("She pays $1.2 million.", "1200000"),
    ("She pays $70k.", "70000"),
    ("She runs 70km.", "70"),
    ("It is 18 m².", "18"),
    ("She leaves at 2:00 pm.", "2"),
    ("It takes 1 1/2 hours.", "1.5"),
    ("so 10-3", "3"),
    ("it is -3 degrees", "-3"),
    ("it is \N{MINUS SIGN}3 degrees", "-3"),
    ("she has $-3", "-3"),
    ("In all:\n- 3 eggs", "3"),
    ("1,2,3", "3"),
    ("about .5", "0.5"),
    ("and so...5", "5"),
    ("no idea.", None),
    ("", None),
]
RUN_ONS = [
    ("She has 18.\n\nQuestion: Twice 2?\nAnswer: 2 * 2\n#### 4", "18"),
    ("The answer is 18.\n\nQ: Twice 2?\nA: The answer is 4.", "18"),
    ("She has 18.\n\n**Problem:** Twice 2?\n\\boxed{4}", "18"),
    ("She has 18.\n\nQuestion 2: Twice 3?\nAnswer: 6\n#### 6", "18"),
    ("#### 18\n\nTwice 2?\n#### 4", "18"),
    ("**Question:** Twice 9?\nIt is 18.", "18"),
]
REASONING = [
    ("<think>\n#### 17\nQuestion: is it \\boxed{17}?</think>\nShe has 18.", "18"),
    ("It may be #### 17\n</think>\nShe has 18.", "18"),
    ("[THINK]The answer is 17.[/THINK]She has 18.", "18"),
    ("analysisThe answer is 17.assistantfinalShe has 18.", "18"),
    ("<think>So far it is 18", None),
    ("<think>It is 18.</think>", None),
]


@pytest.mark.parametrize(
    ("text", "number"), MARKS + HEADINGS + STATEMENTS + LATEX + NUMERALS + RUN_ONS + REASONING
)
def test_the_number_that_an_answer_gives(text, number):
    assert final_number(text) == (number and Decimal(number))


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("So she earns $21 in 7 days.", 21),
        ("So in 7 days she earns $21.", 21),
        ("21 / 7 = 3\nSo she earns $3 on each of the 7 days.", 3),
        ("So it takes 7 days.", 7),
    ],
)
def test_a_number_from_the_question_is_not_taken_for_the_answer(text, number):
    assert final_number(text, "She earns $3 a day. How much in 7 days?") == number


@pytest.mark.parametrize("piece", ["9", "1/", "1 ", "1,000", "\\boxed{", "#### ", "**", "\n"])
def test_a_model_that_repeats_itself_is_just_wrong(piece):
    assert final_number(piece * 20_000) != 18
