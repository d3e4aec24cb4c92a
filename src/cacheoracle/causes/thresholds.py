"""The numbers that decide between noise and a defect, and between one cause and another.

Errors are relative L2 errors. A floor is the error that a correct engine is expected to have. Each number has a probe
in tests/causes/threshold_probes that tests either side of it. Sample sizes, grids, budgets and the few rows without
which a pattern cannot exist stand beside the code that uses them.
"""

# The floor.
FIRST_LAYER_NOISE = 0.4  # epsilons; two correct engines differ by this much in the first layer
ROUNDINGS_PER_LAYER = 2  # each layer adds this many roundings of the size of the first
LONG_SUMS = 64  # times epsilon; float32 and float64 lose more in their sums than in storing them
ANGLE_ERROR = 2.0**-23  # radians for each position, since RoPE angles are computed in float32
CODE_RANGE = 5.0  # the codes of a quantized group span about this many times its root mean square
COARSE_GRID = 0.03  # of the root mean square; fp8 has steps of 0.06, and bfloat16 of 0.004
QUANTIZED_GROWTH = 2.5  # times the first layer's quantization error; it levels off there in SmolLM2's 30 layers
QUANTIZED_PER_LAYER = 0.5  # of the first layer's squared quantization error; each layer adds this much
CODE_FLIPS = 2  # times sqrt(noise * step); on one grid, the sides differ only where noise changes a code
GRID_PER_ERROR = 2.6  # the step of an even grid, over the error that `noise.estimate` expects from it
TF32_SPREAD = 1.8  # times what TF32 does to one product; an error further from that has another source
PROBES_PER_LAYER = 4  # among tensors without a layer, this many add the noise of one layer

# Seeing a coarser precision in the values, which raises the floor.
DISTINCT_VALUES = 16  # masks and counts have fewer, and their mantissas are short without any rounding
GRID_DIMS = 8  # a narrower head has too few neighbours to show a shared scale
GRID_ELEMENTS = 128  # a smaller tensor has too few values to show a grid
GRID_PAIRS = 256  # repeats count as a share of at least this many pairs, so that a few among zeros show no grid
SAME_GRID = 1.5  # times the other side's step; one bit fewer doubles it
TF32_ELEMENTS = 256  # a smaller tensor cannot show that its error is random
TF32_RANGE = 10  # an error this many times under TF32's epsilon comes from something finer
TF32_TRUNCATION = 2  # times TF32's epsilon; truncating errs by up to a whole step, and rounding by half of one

# The limit for a whole tensor.
FIRST_LAYER_LIMIT = 2.5  # floors; nothing has amplified the noise yet
LAYER_GROWTH = 3.0  # times the error of the layers just before; noise grows gradually, and a defect at once
EARLIER_LAYERS = 3  # this many layers count as just before
LOWEST_LIMIT = 2.0  # floors; earlier layers may have been quiet by chance
HIGHEST_LIMIT = 5.0  # floors; a defect that grows gradually must not raise its own limit forever
ROW_IN_TENSOR = 1.25  # times what one row at its limit adds to the whole; such a row must not fail a short tensor
QUANTIZED_LIMIT = 2.0  # times the expected quantization error, which varies little
MOST_NOISE = 0.5  # unrelated tensors are 1.4 apart, so no limit may come near that
SECOND_CAUSE = 1.5  # times the limit; once a cause is known nothing can pass, so a second one needs firmer ground
MEASURED_LIMIT = 2.5  # measured floors; two draws of the same noise stay within this
UNRELATED_FLOOR = 20  # estimated floors; a run that is further from the oracle is of another model or prompt

# The limit for one row. A token that is about to become an attention sink multiplies its noise.
ROW_LIMIT = 2.5  # floors, in the first two layers
ROW_LIMIT_PER_LAYER = 1.8  # floors; each later layer can amplify a row further
DEEP_ROW_LIMIT = 15  # floors; the most that SmolLM2 needs in bfloat16
SINK_DEPTH = 3  # layers; from here on, dtypes finer than bfloat16 allow for rarer sinks
RARE_SINK = 3  # times the usual limit of a row; such a sink may reach this
REROUTED_ROW = 0.08  # finer dtypes allow for rarer sinks up to this, which is less than another expert does
TYPICAL_ROW = 5  # times the median row; rows of a correct engine spread this far
TYPICAL_ROW_PER_LAYER = 0.5  # times the median row; each layer spreads the rows further
TYPICAL_ROW_DEPTH = 14  # layers; deeper ones are allowed no more spread
MOST_TYPICAL_ROW = 1.5  # floors; a defect in most rows must not raise its own limit through the median
PROBE_ROW_LIMIT = 2  # times the tensor's limit; a row that is neither keys nor values may always reach this
CODE_STEPS_IN_ROW = 2.5  # steps, as an L2 norm; a few codes of one row may differ by chance
NARROW_ROW = 8  # elements; narrow rows spread more, so a row of this width has twice the limit
EARLIER_ROW = 4  # times the same row one layer earlier; a noisy row stays noisy
MOST_ROW_NOISE = 0.8  # another token's row is further off than this
DAMAGED_ROW = 2.2  # floors; once a tensor is known to be damaged, a row above this probably is too
STILL_NOISY = 2  # times a noisy row's error one layer earlier; below this, the error is not new

# The limit for one element.
ELEMENT_SPREAD = 12  # times the spread of an element's row and channel
PROBE_ELEMENT_SPREAD = 48  # activations and gradients have heavier tails than keys and values
MOST_ELEMENT_SPREAD = 4  # times the tensor's limit; a wider spread is damage, and must not hide an element
LARGE_ELEMENT = 2  # times the tensor's limit, of the element's own value; large values have large errors
ELEMENT_ROUNDING = 0.25  # epsilons of the root mean square; a small value may be this far off among exact ones
PROBE_ELEMENT_ROUNDING = 4  # likewise, with the heavier tails of a probe
PARTNER_ROUNDING = 2  # epsilons of an element's rotary partner, whose rounding it shares
GROUP_PARTNER = 0.5  # of the largest value of a quantized row, which sets a scale and so counts as a partner
PEAK_ROUNDING = 2  # epsilons of its own value; this much is not counted in choosing a row's worst element
FLIPPED_BIT = 3  # counted from the last bit of the mantissa; rounding may flip a lower one alone

# Structure under the limit. Noise is spread evenly.
STEP_RISE = 3  # times the earlier rows; noise does not rise this much and stay there
STEP_FLOORS = 1.5  # floors; a rise that ends below this is still noise
STEP_RANGE = 30  # rows count as at most this many times under that level, so that exact ones do not outweigh the rest
HEAD_SPREAD = 5  # times the median head; heads with outlier channels reach less
HEAD_FLOORS = 2.5  # floors; a head below this is noise, however quiet the others are
DIM_SPREAD = 10  # times the median dim; a dim has few elements, so it spreads more than a head
DIM_FLOORS = 5  # floors; likewise for a dim
GAIN_SHARE = 0.8  # of the error; noise is as often above a value as below it
GAIN_FLOORS = 0.75  # floors; a smaller factor is within the noise
GAIN_EPSILONS = 0.6  # a rounded constant can move all values by half an epsilon
PURE_GAIN = 0.93  # of the error; above this, there is a factor and hardly any noise
PURE_GAIN_EPSILONS = 0.4  # such a factor is a defect from this size on
SLICE_ELEMENTS = 16  # a row or a dim with fewer says little about its own noise
HEAD_ELEMENTS = 128  # likewise for a head, and for a factor on the whole tensor
STRUCTURE_ROWS = 8  # fewer rows may share a step or a factor by chance

# Errors that lean towards zero in every early layer.
TOWARDS_ZERO = 0.25  # epsilons; truncation takes 0.35 off every value, and rounding to nearest nothing
LEAST_LEANING = 0.5  # of that; the median must reach all of it, and every tensor this much
MOST_LEANING = 1  # epsilons; truncation takes less than this off any value
LEANING_DEPTH = 4  # layers; from here on, the noise of earlier layers covers the leaning
LEANING_ELEMENTS = 1024  # a smaller tensor may lean by chance
LEANING_TENSORS = 4  # fewer tensors may all lean by chance

# When a tensor under its limit needs a closer look.
PLAIN_NOISE = 0.5  # of the limit; once the budget is spent, only a tensor below this may pass unread
PLAIN_ELEMENT = 8  # times the tensor's error; an element that is further off may be a defect, so the tensor is read
PLAIN_ROUNDING = 0.5  # epsilons; the tensor's error counts there as at least one rounding
UNSEEN_ELEMENT = 4  # times the sample's largest error; a larger one elsewhere shows that the sample misses something
UNSEEN_ROUNDING = 2  # epsilons; the sample's largest error counts there as at least this
UNSEEN_ROWS = 2  # times the squared error that the sample and the floor predict; likewise for a run of rows
SUSPECT_RISE = 1.2  # times the floor, or the last keys' error if that is less; worse keys may be rotated wrongly
SUSPECT_FLOORS = 0.5  # floors; keys below this are not suspect, however quiet the last ones were
SUSPECT_ANGLES = 2  # times the error of float32 angles, which a correct rotation has too
SUSPECT_ROWS = 4  # fewer rows cannot tell a slightly wrong rotation from noise

# Accepting a replay, and a second cause downstream of the first.
GROSS = 0.1  # data in the wrong place is further off than this
CLOSER = 0.98  # of the error before, in a few rows; a replay that leaves more has changed nothing
REPLAY_GAIN = 0.7  # of the error before; a replay that leaves more may only have fitted the noise
LOST_ENERGY = 100  # a replay that leaves this many times less energy only matches zeros with zeros
WRONG_ROW = 2  # times the tensor's limit; a row above this is clearly wrong
MENDED_ROWS = 0.6  # of the wrong rows; a second fault may keep the others wrong
MENDED_BY_CHANCE = 3  # rows; mending no more than this proves nothing
PARTIAL_GAIN = 0.125  # of the error before; a replay that leaves less has found the main fault
EVIDENCE = 10  # nats for each fitted number, which was the best of up to 20,000 tries
EVIDENCE_FLOORS = 0.25  # floors; coming closer than this adds no evidence, or one exact row would prove anything
REPLAY_HELPS = 0.95  # of the error before; another tensor in which the replay leaves less has the same fault
OTHER_DATA = 0.5  # a row or a tensor that is further off holds other data, and not a damaged copy
KEYS_FOLLOW = 1.1  # times the error before; keys that hold other data move with their values unless they get worse
PROBE_JUMP = 10  # times every earlier error; cancellation in one operation rarely amplifies an error so much
DOWNSTREAM_LEAP = 3  # times the damage so far; the damage of one cause grows more slowly
INHERITED_LIMIT = 1.5  # times the damage so far; a replay downstream of a cause may leave this much
CLEAN_ROWS = 4  # fewer rows before a known cause are too few to judge by themselves

# Where damage begins, and how wide it is.
ONSET_RISE = 2  # times the quiet rows; rows above this, just before the first damaged one, are damaged too
ONSET_RANGE = 20  # quiet rows count as at most this many times under a damaged one, even if they are exact
PROBE_SHARE = 0.8  # of the error of keys or values; an earlier probe with this much already holds their fault
COPIED_ERROR = 0.05  # of that error; a probe of their size that comes this close holds the same local damage
SPARSE_REST = 0.3  # of a row's squared error; if less is left without its worst element, that element is the damage
SPARSE_WIDTH = 8  # elements; in a narrower row, one of them has most of the error by chance
STRAY_ELEMENTS = 2  # no replay moves so few

# Recognising data in another place.
OTHER_TOKEN = 3  # times GROSS; rows that are further apart belong to different tokens
OTHER_TOKEN_ELEMENTS = 0.5  # of a row; another token changes more of its elements, and a stray write fewer
UNEVEN_HEADS = 4  # times the best head's error; a head that is worse shows a fault of some heads, and not of a token
WRONG_FIRST_ROW = 4  # times the tensor's limit; position 0 alone must be this wrong to show an order of dims
MATCHED_ELEMENTS = 16  # fewer may match a layout by chance
WRONG_AXES = 0.7  # an order of axes that leaves the first elements further off is not replayed
SAME_LAYER = 0.6  # first rows that are closer may be one layer's; unrelated tensors are 1.4 apart
NEARER_LAYER = 0.5  # of the distance to its own layer; a tensor holds another layer only if that is nearer than this

# Truncation.
TRUNCATED_ELEMENTS = 20  # noise errs towards zero this often in a row once in a million tensors
TRUNCATION_GAIN = 0.5  # of the error; truncation shrinks the values by more, and noise by less
TRUNCATED_SHARE = 0.25  # of the elements; truncation changes about half, so more than this change and more stay
TRUNCATION_EXCEPTIONS = 0.01  # of the truncated elements; this many more may differ in another way

# Patterns.
NEAR_THE_NOISE = 4  # times the limit; models that amplify noise more than the estimate allows reach this
ORDINARY_DIFFERENCES = 64  # among more differences than this, an odd zero is part of the noise
OWN_FAULT = 3  # times the others' error; keys, or a first row, that are worse than this have a fault of their own
OWN_FAULT_ROWS = 10  # keys must be that much worse in one row of this many; fewer rows may be noisy ones
ONE_FACTOR = 0.9  # of the error; a factor that makes up more describes the fault by itself
LEAST_LIKE_NOISE = 0.3  # floors of a coarser dtype; a smaller error is not its noise
MOST_LIKE_NOISE = 2  # floors of that dtype; nor is a larger one
FAINT_DAMAGE = 0.5  # of the worst row; where no row is clearly damaged, those above this count
SHARED_DAMAGE = 0.125  # of the worst row's error; keys and values both have this much if it came from their input

# A causal leak, isolated rows, or a boundary.
LEAK_DECAY = 2.5  # the last token has no future to see, so its row is this many times cleaner than the others
LEAK_SHARE = 0.3  # of the rows up to the last wrong one; fewer wrong rows are scattered, and no leak
LEAK_ROWS = 8  # fewer wrong rows at the start are no leak either
SHORT_LEAK = 4  # in a short prompt, one wrong row of this many is enough
ISOLATED_ROWS = 0.15  # of the rows; more than this are no longer isolated
ISOLATED_PEAK = 0.25  # of the worst row; a row below this may only have attended to a wrong one
ISOLATED_DECAY = 50  # later rows that are this many times cleaner than the worst have only attended to it
LASTING_ROWS = 0.3  # of the later rows; if more are damaged, the fault lasts and is not isolated
QUIET_FLOORS = 0.5  # floors; the rows before count as at least this, since they may be quiet by chance
BOUNDARY_RISE = 2  # times the rows before; an error that grows from nothing rises less at any one place
BOUNDARY_TAIL = 0.5  # of a damaged row's error; a second row must reach this, or there is only one wrong row
EARLY_BOUNDARY = 3  # rows; so few before a boundary may be quiet by chance
WEAK_BOUNDARY = 2  # times the usual rise; an early boundary, or one in keys or values alone, needs a steeper one

# Events: the few large differences that a tie makes.
EVENT_SIZE = 30  # times the median error; smaller differences are the tail of the noise
EVENT_RANGE = 1000  # a difference this many times under the root mean square is no event, even among exact values
EVENT_EPSILONS = 8  # of the root mean square; a smaller difference may be rounding
EVENT_ROUNDING = 16  # epsilons of the element's own value, which rounding may add to that
EVENT_ROWS = 0.2  # of the rows of a probe; ties are rare
EVENT_ELEMENTS = 0.05  # of the elements of a probe, outside whole rows; likewise
WHOLE_ROW = 0.125  # of a row; if more of its elements stand out, the row is one event
LONE_ELEMENTS = 4  # this many in a row are still separate events, however narrow it is
PAIRED_EPSILONS = 4  # two errors that cancel to within this are one value that went to another place
PAIRED_ERROR = 1e-3  # of the value; they may always differ by this much, however fine the dtype
EVENT_GAIN = 10  # events explain a tensor if its error is this many times smaller without them
WIDE_DAMAGE = 0.75  # of the channels; an event does not spread to so many, so they show a second cause
WIDE_DAMAGE_ELEMENTS = 64  # one event may reach all of a smaller tensor

# Fitting a rotation.
ROTATED = 2  # times the squared error that no rotation removes; angles that add less are noise
ROTATION_RANGE = 20  # a row this many times cleaner than the worst is not where a wrong rotation begins
POSITION_FLOORS = 2  # floors; wrong positions are looked for only in keys that are further off
PAIRING_MISFIT = 1.5  # times the best pairing's squared error; a pairing that leaves more is not the oracle's
LEAST_ROPE_GAIN = 0.015  # as a logarithm; a smaller factor on the rotary dims is noise
MOST_ROPE_GAIN = 0.45  # as a logarithm; a larger one is not YaRN's
SAME_ROPE_GAIN = 0.02  # a factor this close to undoing YaRN's shows that the engine leaves it out
FIT_SLACK = 0.02  # of the squared error that is left; a rounder parameter that adds less fits as well
ONE_ROW_SLACK = 10  # times that slack; a single row fixes a base less well
SAME_FIT = 0.05  # of the best fault's error; a simpler fault that leaves only this much more is preferred
SAME_FIT_RANGE = 20  # so is one whose further error is this many times under the floor
FREE_TABLE_ROWS = 6  # a frequency for each pair could fit fewer rows by chance
FREE_PAIRING_ROWS = 8  # likewise, where the pairing is fitted too

# Naming a rotation without a config. The first pair turns by one radian for each position, and later pairs by less.
MISSING_SLOPE = 0.9  # radians for each position; where RoPE is missing, the first pair lags by more
FIRST_PAIR_SLOPE = 0.01  # radians for each position; where no base fits, its lag must be this close to 1
SLOPE_NOISE = 1e-3  # radians for each position; no later pair may then lead, or lag the one before, by more
FAINT_PAIR = 1e4  # a pair with this many times less weight than the heaviest has no reliable slope
OFFSET_ANGLE = 0.06  # radians; an offset fits if it gives the first pair's angle to within this
FREQUENCY_RISE = 0.05  # radians for each position; angles that rise more from pair to pair are no frequencies
LARGE_OFFSET = 32  # positions; a larger offset with an odd base may be a small one under an unknown scaling
OFFSET_ROWS = 4  # fewer rows cannot show that all are rotated alike
SLOWEST_PAIR_ANGLE = 0.3  # radians; an offset turns the last pair by less, and a change of sign by more
SLOWEST_PAIR_SHARE = 0.125  # of the largest angle; likewise
