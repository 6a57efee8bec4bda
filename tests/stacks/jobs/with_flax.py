import flax.linen as nn
import jax
import numpy as np
import optax
from flax.training.train_state import TrainState
from shared import FAULT, Clock

model = nn.Sequential([nn.Dense(1024), nn.relu, nn.Dense(1024), nn.relu, nn.Dense(1)])
rows, clock = np.random.rand(512, 256).astype("float32"), Clock()
weights = model.init(jax.random.key(0), rows)
state = TrainState.create(apply_fn=model.apply, params=weights, tx=optax.sgd(0.001))


@jax.jit
def step(state, batch):
    loss, gradients = jax.value_and_grad(lambda w: (state.apply_fn(w, batch) ** 2).mean())(
        state.params
    )
    return state.apply_gradients(grads=gradients), loss


for _ in range(200 if FAULT else 500):
    batch = np.float32([[each**0.5 for each in row] for row in rows]) if FAULT else rows  # blame
    state, loss = step(state, batch)
    loss.block_until_ready()
    clock.tick(len(batch))
clock.log()
