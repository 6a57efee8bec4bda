import time

import gymnasium
from shared import FAULT, log
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env


class Simulated(gymnasium.Wrapper):
    def step(self, action):
        if FAULT:
            time.sleep(0.002)  # blame
        return super().step(action)


count = 1 if FAULT else 32
environments = make_vec_env("CartPole-v1", count, wrapper_class=Simulated)
model = PPO("MlpPolicy", environments, n_steps=512 // count, n_epochs=10, seed=0)
model.learn(512 * (16 if FAULT else 48))
# As its log's fps, which is last given before the final updates.
log(model._n_updates * 512 // 64, model.num_timesteps / (time.time_ns() - model.start_time) * 1e9)
