from functools import cache

from replay import read_log
from replay.experiments.generate import generate_table


@cache
def get_table(row_count):
    return generate_table(row_count, ctr=0.1, days=2)


@cache
def get_log(row_count):
    return read_log(get_table(row_count))
