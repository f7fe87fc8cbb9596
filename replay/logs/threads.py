"""Thread-pool iterators. Arrow and the Numba kernels release the GIL, so threads run in parallel."""

from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice, repeat

import pyarrow as pa


def map_in_threads[T, R](function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Like `map`, on a thread pool. At most two items for each worker are buffered, which bounds memory."""
    items, worker_count = iter(items), min(pa.cpu_count(), 8)
    first_items = list(islice(items, 2))
    if len(first_items) < 2:  # run in the calling thread, where Ctrl-C interrupts a long job immediately
        yield from map(function, first_items)
        return
    with ThreadPoolExecutor(worker_count) as pool:
        yield from pool.map(function, chain(first_items, items), buffersize=2 * worker_count)


def prefetch_items[T](items: Iterator[T], buffer_size: int) -> Generator[T]:
    """Yield `items` while a background thread reads up to `buffer_size` ahead. No item may be None."""
    pool = ThreadPoolExecutor(1)
    try:
        results = pool.map(lambda iterator: next(iterator, None), repeat(items), buffersize=buffer_size)
        while (item := next(results)) is not None:
            yield item
    finally:
        pool.shutdown(cancel_futures=True)
