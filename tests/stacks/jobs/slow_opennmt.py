import time

from onmt.bin.train import main
from onmt.inputters import dynamic_iterator

stack = dynamic_iterator.tensorify


def stack_slowly(*args):
    time.sleep(0.4)  # blame
    return stack(*args)


dynamic_iterator.tensorify = stack_slowly
main()
