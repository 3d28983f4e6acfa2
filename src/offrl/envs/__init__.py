"""Gymnasium environments, made to look as the data does. Importing this registers our own."""

import gymnasium as gym

gym.register("offrl/KeyToDoor-v0", f"{__name__}.key_to_door:KeyToDoor", max_episode_steps=30)
gym.register(
    "offrl/FlippingCheetah-v0", f"{__name__}.cheetahs:FlippingCheetah", max_episode_steps=400
)
gym.register(
    "offrl/TossedCheetah-v0",
    f"{__name__}.cheetahs:FlippingCheetah",
    max_episode_steps=100,
    kwargs={"tossed": True},
)
gym.register("offrl/PacedCheetah-v0", f"{__name__}.cheetahs:PacedCheetah", max_episode_steps=200)
gym.register(
    "offrl/InformedPacedCheetah-v0",
    f"{__name__}.cheetahs:PacedCheetah",
    max_episode_steps=200,
    kwargs={"shows_speed": True},
)
for name in ("Reactor", "Tower", "Column"):
    gym.register(f"offrl/{name}-v0", f"{__name__}.plants:{name}", max_episode_steps=1000)
