import time

from keras_common import FIXED, X, Y, regressor


def parsed():
    while True:
        if not FIXED:
            time.sleep(0.05)  # blame
        yield X, Y


regressor().fit(parsed(), steps_per_epoch=60, verbose=0, shuffle=False)
