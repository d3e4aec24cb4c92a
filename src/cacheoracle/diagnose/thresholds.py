"""The numbers by which `check` decides. A ratio is an error over the measured noise, both as root mean squares."""

# Correct engines stay under these ratios, and what exceeds one is a defect.
BAD_TENSOR = 2.5
BAD_ROW = 7.0  # a token on the brink of becoming an attention sink multiplies its noise
BAD_CHANNEL = 15.0
BAD_ELEMENT = 40.0
GROSS = 20.0  # no tie of another token gives such a ratio, and after its layer one noise run is enough
CHAOTIC = 0.05  # a relative noise beyond this grows by leaps in single rows
LEAST_ROUNDING = 0.05  # an engine that really computes in a dtype has at least this ratio everywhere

# A mistake is confirmed only if it leaves no more than this, which is tighter, since a near miss also leaves little.
CONFIRMED_TENSOR = 1.6
CLEAR_DROP = 4.0  # beside a later fault, or a mistake in the same module, it must also cut the error by this factor
NO_NEAR_MISS = 1e3  # one that cuts the error by this factor may leave as much as a correct engine
HINT_SHARE = 0.75  # of the squared error; a mistake that accounts for less is not worth a hint
JUMP = 5.0  # an error this many times all earlier ones is a further fault

# The estimate of a mistake is 1 if the engine makes it and 0 if not. These are distances in its standard errors.
PROMISING = 3.0  # enough for a replay, and what each half of the data must show on its own
SHOWS = 5.0
SHOWS_WHEN_FITTED = 6.5  # a free parameter and a free layer give chance more tries
BEYOND_CHANCE = 15.0  # under this, the standard error is measured again with more runs
RULED_OUT = 4.0
TOLD_APART = 3.0  # between two mistakes that both fit
NEAR_ONE = 0.2  # an estimate this close to 1 is whole, however small its standard error
IN_SOME_LAYERS = 0.2  # an estimate above this may come from a mistake that only some layers have

# An effect whose mean square is less than this, in units of the noise, is float32's own rounding. That rounding can
# lean one way, as a tiny change of a parameter does, so in float32 an effect must stand clear of it.
LEAST_EFFECT, LEAST_FLOAT32_EFFECT = 1e-5, 9.0
SMALLEST_FACTOR = 0.75  # epsilons; a factor closer to 1 is what rounding a constant gives, and no mistake
NEAR_TIE = 6.0  # two scores of a top-k are a near tie if they are closer than this many times their noise

MANY_CHOICES = 8  # a mistake that changes the top-k of so many tokens, each as the engine does, is no chance

NOISE_RUNS, NOISE_RUNS_OF_FEW_ROWS, MORE_NOISE_RUNS = 3, 8, 24
CONTROL_RUNS, LIKE_A_CONTROL = 6, 2.0  # an engine within this factor of a correct run that fails gets no verdict
FEW_ROWS = 600  # in all tensors together

# For tokens. A greedy token's logit may lie under the largest by this many times the noise of the logits.
TOKEN_GAP = 6.0
CONVICTING_TOKENS = 4  # the correct model must refuse at least so many different pairs of consecutive tokens
# Any other explanation must leave this many times the gaps, and this many standard deviations of the logits more.
LEAD_FACTOR, LEAD_SPREADS = 2.8, 1.0

# Work is counted in runs of a tiny layer, which take about a millisecond.
BUDGET, BUDGET_FORWARDS = 30_000, 350  # the default is the larger of the two
ALLOWANCE = 1_500  # once a mistake fits, for its rivals; and once the engine has failed, for a fainter mistake
DAMAGE_FORWARDS = 40  # for finding a damaged part in one block
QUICK_FORWARD = 40  # with a costlier forward, the allowance would not reach through the catalogue

# The odds of a candidate before any evidence, against those of the same mistake in all layers with its first guess.
PRIOR_ONE_LAYER, PRIOR_OTHER_VALUE, PRIOR_UNLIKELY = 0.1, 0.05, 0.002
# And those of the likeliest change that is derived from the first suspect. The catalogue's likely mistakes come first.
PRIOR_DAMAGE, PRIOR_PARAMETER, PRIOR_SOURCE = 0.01, 0.007, 0.005
SIMPLER = 3.0  # the log odds for a mistake with no parameter, and again for one that is not confined
FAR_BEHIND = 36.0  # the log odds against a mistake at which it is not worth a run through more layers
MOST_MISTAKES = 4
