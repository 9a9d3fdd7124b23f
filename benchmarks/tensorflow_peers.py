"""The same work on TensorFlow: graph mode with prepared callables, its fastest way from numpy.

One thread makes all calls, so none ever blocks and no hand-off between threads is charged.
"""

import os
import time

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.python.ops import data_flow_ops


def queue(block, blocks=200):
    with tf.Graph().as_default(), tf.Session() as session:
        fifo = tf.queue.FIFOQueue(1024, tf.float32, [(128,)])
        rows = tf.placeholder(tf.float32, block.shape)
        put = session.make_callable(fifo.enqueue_many(rows), [rows])
        get = session.make_callable(fifo.dequeue_many(100))
        put(block)
        get()
        began, size = time.perf_counter(), 156
        for _ in range(blocks):
            put(block)
            size += 256
            while size >= 100:
                size -= len(get())
        return blocks * 256 / (time.perf_counter() - began)


def barrier(block, chunks):
    calls = [[np.array([b"%d" % key for key in keys], object) for keys in c] for c in chunks]
    with tf.Graph().as_default(), tf.Session() as session:
        join = data_flow_ops.Barrier([tf.float32] * 3, [(128,)] * 3)
        feeds = [tf.placeholder(tf.string, [256]), tf.placeholder(tf.float32, block.shape)]
        inserts = [session.make_callable(join.insert_many(c, *feeds), feeds) for c in range(3)]
        ready = session.make_callable(join.ready_size())
        take = session.make_callable(join.take_many(256))
        for insert in inserts:
            insert(calls[0][0], block)
        ready()
        take()
        began, taken = time.perf_counter(), 0
        for step in zip(*calls, strict=True):
            for insert, keys in zip(inserts, step, strict=True):
                insert(keys, block)
            while ready() >= 256:
                taken += len(take()[1])
        return taken / (time.perf_counter() - began)


def staging_map(row, items=500):
    with tf.Graph().as_default(), tf.Session() as session:
        area = data_flow_ops.MapStagingArea([tf.float32], [(128,)])
        key, value = tf.placeholder(tf.int64, []), tf.placeholder(tf.float32, row.shape)
        put = session.make_callable(area.put(key, [value], [0]), [key, value])
        get = session.make_callable(area.get(key)[1], [key])
        put(-1, row)
        get(-1)
        began = time.perf_counter()
        for number in range(items):
            put(number, row)
            get(number)
        return items / (time.perf_counter() - began)
