"""Whether a server in its default arithmetic is as near to float32 as MXFP8 allows."""

from support import zoo
from support.replies import typical_distance


def check_near(replies, model, base=None, roundings=2):
    """Rounded weights are some way off. Each further rounding adds as much again, in squares."""
    want, rounded = replies.by(model), replies.by(base or zoo.rounded(model))
    # Apart, or the median would hide a fault of the phase with fewer rows.
    for phase, rows in (("prefill", ~replies.decoded), ("decode", replies.decoded)):
        weights_alone = typical_distance(rounded[rows], want[rows])
        distance = typical_distance(replies.logprobs[rows], want[rows])
        print(f"{phase}: distance {distance:.3f}, of rounded weights alone {weights_alone:.3f}")
        assert distance < (2 * roundings) ** 0.5 * weights_alone, phase
