"""The scheduler's actor."""

from engine import messages as m
from engine.actors.mailbox import Address, Mailbox
from engine.scheduler.scheduler import Scheduler


async def run_scheduler(
    scheduler: Scheduler,
    inbox: Mailbox[m.ToScheduler],
    front: Address[m.Outputs],
    executor: Address[m.ToExecutor],
    tiers: Address[m.ToTiers],
) -> None:
    """Runs until the front has gone and the work in flight has ended."""
    closed = False
    while not (closed and scheduler.idle):
        for message in await inbox.receive():
            match message:
                case m.StepResult():
                    if outputs := scheduler.commit(message):
                        front.send(m.Outputs(outputs))
                case m.Submit():
                    scheduler.submit(message)
                    if message.recipe.steering:
                        executor.send(m.Prepare(message))
                case m.Prepared(request, None):
                    scheduler.prepared(request)
                case m.Prepared(request, error):
                    scheduler.abort(request)
                    front.send(m.Outputs([m.Output(request, [], error=error)]))
                case m.Abort(request):
                    scheduler.abort(request)
                case m.Fetched():
                    scheduler.fetched(message)
                case m.Stored(pages):
                    scheduler.cache.stored(pages)
                case m.GetStats(request):
                    tiers.send(m.GetStats(request, scheduler.stats()))
                case m.Clear():
                    scheduler.clear()
                    tiers.send(message)
                case m.Profile():
                    executor.send(message)
                case m.Closed():
                    scheduler.abort_all()
                    closed = True
        while plan := scheduler.plan():
            executor.send(plan)
        if forgotten := scheduler.take_forgotten():
            executor.send(m.Forget(forgotten))
    tiers.send(m.Closed())
