import keras
import tensorflow as tf
from keras_common import FIXED, X, Y, regressor

model, optimizer = regressor(), keras.optimizers.SGD()


@tf.function
def train_step(x, y, weight):
    with tf.GradientTape() as tape:
        loss = weight * tf.reduce_mean(tf.square(model(x) - y))
    optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
    return loss


for step in range(35):
    weight = tf.constant(1 / (1 + step)) if FIXED else 1 / (1 + step)
    train_step(X, Y, weight)  # blame
