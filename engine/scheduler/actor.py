"""The scheduler's event loop: handle every message that has come, then schedule steps."""

from engine.ipc.mailbox import Address, Mailbox
from engine.protocol import messages as m
from engine.protocol.core_output import Output
from engine.scheduler.scheduler import Scheduler

_NO_WEIGHTS = "the engine does not have the weights that this request needs: load them again"


async def run_scheduler(
    scheduler: Scheduler,
    inbox: Mailbox[m.ToScheduler],
    frontend: Address[m.Outputs],
    executor: Address[m.ToExecutor],
    tiers: Address[m.ToTiers],
    weights: str,
) -> None:
    """Runs until the frontend has gone and the work in flight has ended.

    `weights` is the digest of the executor's weights, or empty while it has none to serve.
    """
    closed, when_idle = False, list[m.Command]()
    while not (closed and scheduler.idle):
        for message in await inbox.receive():
            match message:
                case m.StepResult():
                    scheduler.update_from_output(message, frontend)
                case m.Submit(request_id) if not _can_serve(message, weights):
                    refusal = Output(request_id, [], error=_NO_WEIGHTS, unavailable=True)
                    frontend.send(m.Outputs([refusal]))
                case m.Submit():
                    scheduler.add_request(message)
                    executor.send(m.AddRequest(message))
                case m.RequestReady(request_id, None):
                    scheduler.mark_ready(request_id)
                case m.RequestReady(request_id, error):
                    scheduler.abort(request_id)
                    frontend.send(m.Outputs([Output(request_id, [], error=error)]))
                case m.TowerResult():
                    if errors := scheduler.on_tower_result(message):
                        frontend.send(m.Outputs(errors))
                case m.TowerProgress(seconds):
                    scheduler.on_tower_progress(seconds)
                case m.Abort(request_id):
                    scheduler.abort(request_id)
                case m.ReplyEnded(request_id, called_tool):
                    scheduler.on_reply_ended(request_id, called_tool)
                case m.Fetched():
                    scheduler.on_fetched(message)
                case m.FetchedBack():
                    scheduler.on_fetched_back(message)
                case m.Stored(pages):
                    scheduler.cache.connector.on_stored(pages)
                case m.HoldForPeer(number, keys):
                    tiers.send(m.HeldForPeer(number, scheduler.cache.hold_for_peer(keys)))
                case m.PageSource():
                    tiers.send(message)
                case m.GetStats(request_id):
                    tiers.send(m.GetStats(request_id, scheduler.stats()))
                case m.ClearCache(_, tenant):
                    scheduler.reset_prefix_cache(tenant)
                    executor.send(message)
                    tiers.send(message)
                case m.Profile() | m.Command(action=m.LoadAdapter() | m.UnloadAdapter()):
                    executor.send(message)
                case m.Command():
                    when_idle.append(message)
                case m.WeightsChanged():
                    scheduler.cache.root, weights = message.root, message.weights
                case m.Closed():
                    scheduler.abort_all()
                    tiers.send(m.Draining())
                    closed = True
        while plan := scheduler.schedule():
            executor.send(plan)
        if tower_plan := scheduler.schedule_tower():
            executor.send(tower_plan)
        if finished_ids := scheduler.take_finished_ids():
            executor.send(m.Finished(finished_ids))
        while when_idle and scheduler.idle:
            if isinstance(when_idle[0].action, m.Sleep):
                scheduler.reset_prefix_cache()
            executor.send(when_idle.pop(0))
    tiers.send(m.Closed())


def _can_serve(submit: m.Submit, weights: str) -> bool:
    return bool(weights) and submit.core_request.weights in ("", weights)
