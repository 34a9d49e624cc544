"""Asks a world's daemon for its advice."""

from runtimehook.advice.cures import from_daemon


def advice(world, pod=None, has_api=False):
    sampler = world.engine.context.sampler
    return from_daemon(world.ledger, sampler.judged, sampler.not_judged, pod, has_api)


def causes(report):
    return {one.pod: (one.cause, one.settings) for one in report.advice}


def by_pod(world):
    return {one.pod: one for one in advice(world).advice}
