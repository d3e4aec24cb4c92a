"""The numbers that decide between noise and a defect, and between one cause and another.

Errors are relative L2 errors. A floor is the error that a correct engine is expected to have. Each number has a test
on either side of it in tests/causes/test_thresholds.py. Sample sizes and grids stand beside the code that uses them.
"""

# The floor.
FIRST_LAYER_NOISE = 0.4  # epsilons; two correct engines differ by this much in the first layer
LONG_SUMS = 64  # times epsilon; float32 and float64 lose more in their sums than in storing them
ANGLE_ERROR = 2.0**-23  # radians for each position, since RoPE angles are computed in float32
CODE_RANGE = 5.0  # the codes of a quantized group span about this many times its root mean square
COARSE_GRID = 0.03  # of the root mean square; fp8 has steps of 0.06, and bfloat16 of 0.004
QUANTIZED_GROWTH = 2.5  # times the first layer's quantization error; it levels off there in SmolLM2's 30 layers
TF32_SPREAD = 1.8  # times what TF32 does to one product; an error further from that has another source
PROBES_PER_LAYER = 4  # among tensors without a layer, this many add the noise of one layer

# The limit for a whole tensor.
FIRST_LAYER_LIMIT = 2.5  # floors; nothing has amplified the noise yet
LAYER_GROWTH = 3.0  # times the error of the layers just before; noise grows gradually, and a defect at once
LOWEST_LIMIT = 2.0  # floors; earlier layers may have been quiet by chance
HIGHEST_LIMIT = 5.0  # floors; a defect that grows gradually must not raise its own limit forever
QUANTIZED_LIMIT = 2.0  # times the expected quantization error, which varies little
MOST_NOISE = 0.5  # unrelated tensors are 1.4 apart, so no limit may come near that
SECOND_CAUSE = 1.5  # times the limit; once a cause is known nothing can pass, so a second one needs firmer ground
MEASURED_LIMIT = 2.5  # measured floors; two draws of the same noise stay within this
UNRELATED_FLOOR = 20  # estimated floors; a run that is further from the oracle is of another model or prompt

# The limit for one row. A token that is about to become an attention sink multiplies its noise.
ROW_LIMIT = 2.5  # floors, in the first two layers
ROW_LIMIT_PER_LAYER = 1.8  # floors; each later layer can amplify a row further
DEEP_ROW_LIMIT = 15  # floors; the most that SmolLM2 needs in bfloat16
REROUTED_ROW = 0.08  # finer dtypes allow for rarer sinks up to this, which is less than another expert does
TYPICAL_ROW = 5  # times the median row; rows of a correct engine spread this far
EARLIER_ROW = 4  # times the same row one layer earlier; a noisy row stays noisy
MOST_ROW_NOISE = 0.8  # another token's row is further off than this
DAMAGED_ROW = 2.2  # floors; once a tensor is known to be damaged, a row above this probably is too

# Structure under the limit. Noise is spread evenly.
STEP_RISE = 3  # times the earlier rows; noise does not rise this much and stay there
HEAD_SPREAD = 5  # times the median head; heads with outlier channels reach less
DIM_SPREAD = 10  # times the median dim; a dim has few elements, so it spreads more than a head
GAIN_SHARE = 0.8  # of the error; noise is as often above a value as below it
ELEMENT_SPREAD = 12  # times the spread of an element's row and channel
PROBE_ELEMENT_SPREAD = 48  # activations and gradients have heavier tails than keys and values
TOWARDS_ZERO = 0.25  # epsilons; truncation takes 0.35 off every value, and rounding to nearest nothing

# Accepting a replay.
GROSS = 0.1  # data in the wrong place is further off than this
REPLAY_GAIN = 0.7  # of the error before; a replay that leaves more may only have fitted the noise
MENDED_ROWS = 0.6  # of the wrong rows; a second fault may keep the others wrong
PARTIAL_GAIN = 0.125  # of the error before; a replay that leaves less has found the main fault
EVIDENCE = 10  # nats for each fitted number, which was the best of up to 20,000 tries
DOWNSTREAM_LEAP = 3  # times the damage so far; the damage of one cause grows more slowly

# Patterns.
NEAR_THE_NOISE = 4  # times the limit; models that amplify noise more than the estimate allows reach this
ORDINARY_DIFFERENCES = 64  # among more differences than this, an odd zero is part of the noise
TRUNCATED_ELEMENTS = 20  # noise errs towards zero this often in a row once in a million tensors
OWN_FAULT = 3  # times the others' error; keys, or a first row, that are worse than this have a fault of their own
LEAK_DECAY = 2.5  # the last token has no future to see, so its row is this many times cleaner than the others
ISOLATED_ROWS = 0.15  # of the rows; more than this are no longer isolated
BOUNDARY_RISE = 2  # times the rows before; an error that grows from nothing rises less at any one place
EVENT_SIZE = 30  # times the median error; smaller differences are the tail of the noise
EVENT_ROWS = 0.2  # of the rows of a probe; ties are rare
EVENT_ELEMENTS = 0.05  # of the elements of a probe, outside whole rows; likewise
