"""The type and meaning of each setting that several methods have. Their values are the methods'."""

from typing import Annotated, Literal

from pydantic import Field

from offrl.algorithms import learner
from offrl.algorithms.base import (
    BelowOne,
    Count,
    Inside,
    NonNegative,
    Positive,
    Share,
    Sizes,
    one_of,
)
from offrl.algorithms.custom import Custom, named_or_custom
from offrl.data.hindsight import AGGREGATORS, checked_feature

_Whole = Annotated[int, Field(ge=0)]
_Three = Annotated[Sizes, Field(min_length=3, max_length=3)]
_Feature = Annotated[str | Custom, *named_or_custom(checked_feature)]
_Aggregator = Annotated[str | Custom, *named_or_custom(one_of(AGGREGATORS))]


def _is(meaning: str) -> object:
    return Field(description=meaning)


Hidden = Annotated[Sizes, _is("Hidden layer sizes.")]
LearningRate = Annotated[Positive, _is("The optimiser's learning rate.")]
Schedule = Annotated[learner.Schedule, _is("The learning rates' course: constant, or cosine to 0.")]
FrameStack = Annotated[Count, _is("Frames: how many make one observation.")]
Channels = Annotated[_Three, _is("Frames: the channels of the three convolutions.")]

ActorHidden = Annotated[Sizes, _is("The actor's hidden layer sizes.")]
CriticHidden = Annotated[Sizes, _is("The critics' hidden layer sizes.")]
ActorRate = Annotated[Positive, _is("The actor's learning rate.")]
CriticRate = Annotated[Positive, _is("The critics' learning rate.")]
Discount = Annotated[BelowOne, _is("How much a reward one step later counts.")]
TargetRate = Annotated[Share, _is("The Polyak rate of the target networks.")]
RewardScaling = Annotated[
    Literal["none", "deviation", "size", "range"],
    _is(
        "Divide rewards by their standard deviation; by their size, which is that unless episodes "
        "can end early; or so that returns span 1000 (range). Not for 0/1 schemes."
    ),
]
RewardFactor = Annotated[Positive, _is("Scaled rewards are multiplied by this.")]
RewardShift = Annotated[float, _is("This is then added to them.")]
LayerNorm = Annotated[bool, _is("Layer normalisation in the value networks.")]
StartAtMeanValue = Annotated[bool, _is("Start the critics at the data's mean value, not at 0.")]
TargetNoise = Annotated[NonNegative, _is("The standard deviation of the backup's noise.")]
AutoencoderHidden = Annotated[Sizes, _is("The action autoencoder's hidden layer sizes.")]
AutoencoderRate = Annotated[Positive, _is("The autoencoder's learning rate.")]
LatentLimit = Annotated[Positive, _is("Proposals come from latents clipped to this.")]
BackupSamples = Annotated[Count, _is("Candidate actions at the next state.")]
WeightedShare = Annotated[
    BelowOne, _is("The share of the actor's examples that are drawn by their episode's return.")
]
ReturnTemperature = Annotated[
    Positive, _is("Lower favours the best episodes more. In units of the spread of returns.")
]
CloningRate = Annotated[Positive, _is("The clone's learning rate.")]
OwnCloningShare = Annotated[Inside, _is("The share of the updates that fit the clone, first.")]
Hazard = Annotated[
    NonNegative, _is("What a step costs, in good steps, at twice the distance that is familiar.")
]

Context = Annotated[Count, _is("Steps in a window.")]
Blocks = Annotated[Count, _is("Residual blocks.")]
Width = Annotated[Count, _is("The size of a token.")]
Heads = Annotated[Count, _is("Attention heads.")]
Window = Annotated[Count, _is("Tokens that a filter spans, its own included.")]
ActionTokens = Annotated[bool, _is("Show the model its earlier actions.")]
TimestepEmbedding = Annotated[bool, _is("Embed each step's place in its episode.")]
ReturnHead = Annotated[bool, _is("Also learn to predict the return-to-go.")]
Dropout = Annotated[BelowOne, _is("The share of activations dropped in training.")]
OptimiserKind = Annotated[Literal["adamw", "lamb"], _is("adamw or lamb.")]
Warmup = Annotated[_Whole, _is("Updates over which the learning rate rises.")]
WeightDecay = Annotated[NonNegative, _is("The optimiser's weight decay.")]
GradientNorm = Annotated[Positive, _is("Longer gradients are clipped to this norm.")]
ReturnScale = Annotated[
    Positive | Literal["auto"],
    _is("What returns are divided by. auto is the data's largest; 0/1 schemes read 1000 as auto."),
]
SampleActions = Annotated[bool, _is("Discrete actions: sample, and not take the likeliest.")]
TargetEntropy = Annotated[
    float,
    _is("The least entropy per action dimension; if discrete, the log of its share of the most."),
]
MultiplierRate = Annotated[Positive, _is("The Lagrange multiplier's learning rate.")]
ActingContext = Annotated[Count | Literal["all"], _is("Steps of context when acting, or all.")]

Feature = Annotated[
    _Feature,
    _is("What to match: reward, obs, columns as in obs:13,14 or, from Python, a function."),
]
Aggregator = Annotated[
    _Aggregator,
    _is("What is given of the feature's future: sum, histogram, last or, from Python, a function."),
]
Bins = Annotated[Count, _is("Histograms: bins per column, over the data's range.")]
HistogramDiscount = Annotated[Share, _is("Histograms: the discount on later steps.")]
Counts = Annotated[bool, _is("Histograms: leave them as counts, not shares.")]
SummarySize = Annotated[Count, _is("Numbers in an example's summary.")]
EncoderHidden = Annotated[Sizes, _is("The encoder's hidden layer sizes.")]
Episodes = Annotated[Count, _is("Episodes that share a batch.")]
Objective = Annotated[Literal["ae", "cpc", "none"], _is("The encoder's own loss: ae, cpc or none.")]
Coupling = Annotated[
    Literal["apart", "joint", "frozen"],
    _is(
        "The encoder learns apart from the action loss, joint with it, or first and is then frozen."
    ),
]
FeatureSize = Annotated[Count, _is("Numbers in the learned feature.")]
LaterSamples = Annotated[Count, _is("States that stand for the rest of the episode.")]
PretrainingShare = Annotated[BelowOne, _is("With frozen: the encoder's share of the updates.")]
