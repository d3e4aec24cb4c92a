"""The numbers by which `check` decides. A ratio is an error over the measured noise, both as root mean squares."""

# Correct engines stay under these ratios, and what exceeds one is a defect.
BAD_TENSOR = 2.5
BAD_ROW = 7.0  # a token on the brink of becoming an attention sink multiplies its noise
BAD_ELEMENT = 40.0

# A mistake is confirmed only if it leaves no more than this, which is tighter, since a near miss also leaves little.
CONFIRMED_TENSOR = 1.6
CLEAR_DROP = 4.0  # where a later fault remains, a mistake must also cut the error of its own tensors by this factor

# The estimate of a mistake is 1 if the engine makes it and 0 if not. These are distances in its standard errors.
SHOWS = 5.0
SHOWS_WHEN_FITTED = 6.5  # a free parameter and a free layer give chance more tries
BEYOND_CHANCE = 15.0  # under this, the standard error is measured again with more runs
PROMISING = 3.0  # enough for a closer look
RULED_OUT = 4.0
TOLD_APART = 3.0  # between two mistakes that both fit

# An effect whose mean square is less than this, in units of the noise, is float32's own rounding. That rounding can
# lean one way, as a tiny change of a parameter does, so in float32 an effect must stand clear of it.
LEAST_EFFECT, LEAST_FLOAT32_EFFECT = 1e-5, 9.0

# A factor closer to 1 than this many epsilons is what rounding a constant gives, and no mistake.
SMALLEST_FACTOR = 0.75

# The scores of a router are a near tie if they are closer than this many times their noise.
NEAR_TIE = 6.0

# For text alone. A greedy token's logit may lie under the largest by this many times the noise of the logits.
TOKEN_GAP = 6.0
CONVICTING_TOKENS = 4  # the correct model must refuse at least so many different pairs of consecutive tokens
# Any other explanation must leave this many times the gaps, and this many standard deviations of the logits more.
LEAD_FACTOR, LEAD_SPREADS = 2.8, 1.0
