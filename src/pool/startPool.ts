import { Deferred, Effect, Exit, type Scope } from "effect"
import type { Settings } from "../options/settings.js"
import type { Action } from "../core/model.js"
import type { ConnectError } from "./errors.js"
import { makeAdmission } from "./Admission.js"
import { ringAlarm } from "./alarm.js"
import type { ConnectionKind } from "./ConnectionKind.js"
import { Engine } from "./Engine.js"
import { closeOnError, supervise } from "./fibers.js"
import type { Background } from "./Background.js"
import { Keepers } from "./Keepers.js"
import { watchLeaks } from "./leaks.js"
import { Lender } from "./Lender.js"
import type { Answer, FiberLoan } from "./FiberLoan.js"
import { connectError, Rejections } from "./Rejections.js"
import { shutDown } from "./shutDown.js"
import { traceWait } from "./traceWait.js"

export interface RunningPool<C, A> {
  readonly engine: Engine<C, A>
  readonly lender: Lender<C, A>
  /** The result of the first attempt to connect. */
  readonly firstConnect: Effect.Effect<void, unknown>
  readonly resize: (maxSize: number, minSize: number) => Effect.Effect<void>
}

const perform = <C, A>(
  action: Action<FiberLoan<C, A>>,
  engine: Engine<C, A>,
  keepers: Keepers<C, A>,
  rejections: Rejections<C, A>
): void => {
  switch (action.type) {
    case "grant":
      engine.meters.waitTime.add(action.waited)
      action.loan.waiter?.answer(Exit.void)
      return traceWait(engine, action.loan, action.waited, Exit.void)
    case "reject": {
      const answer: Answer = Exit.fail(rejections.errorFor(action.loan, action.why))
      action.loan.waiter?.answer(answer)
      return traceWait(engine, action.loan, engine.background.now() - action.loan.since, answer)
    }
    case "connect":
      return keepers.connect(action.slot)
    case "check":
      return keepers.check(action.slot, action.check)
    case "overdue":
      return keepers.overdue(action.slot, action.allowance)
    case "close":
      return keepers.close(action.slot, action.reason)
  }
}

export const startPool = <C, A>(
  settings: Settings,
  kind: ConnectionKind<C, A>,
  background: Background
): Effect.Effect<RunningPool<C, A>, ConnectError, Scope.Scope> =>
  Effect.gen(function* () {
    const engine: Engine<C, A> = new Engine(settings, kind, background, (action) =>
      perform(action, engine, keepers, rejections)
    )
    const keepers: Keepers<C, A> = new Keepers(engine)
    const rejections: Rejections<C, A> = new Rejections(engine)
    const admission = makeAdmission(settings.maxSize, settings.maxWait, () => rejections.queueFull())

    if (settings.leakTimeout < Infinity) yield* supervise("leak timer", watchLeaks(engine))
    if (kind.ping && settings.heartbeatInterval < Infinity) {
      const beat = engine.transition((state, now) => state.heartbeat(now))
      const open = Effect.suspend(() => (engine.state.slots.size > 0 ? Effect.void : engine.stirring))
      yield* supervise("heartbeat", Effect.zipRight(open, Effect.delay(beat, settings.heartbeatInterval)))
    }
    yield* Effect.addFinalizer(() =>
      Effect.ensuring(
        shutDown(engine, keepers),
        Effect.sync(() => engine.meters.retire())
      )
    )
    yield* supervise("alarm", ringAlarm(engine, rejections))
    const { maxSize, minSize } = engine.state.limits
    const keepOpen = (count: number): Effect.Effect<void> =>
      engine.transition((state, now) => state.resize(maxSize, count, now))
    if (settings.failFast) {
      yield* keepOpen(1)
      yield* Effect.mapError(Deferred.await(keepers.firstConnect), (cause) => connectError(settings.name, cause))
    }
    yield* keepOpen(minSize)

    const resize = (maxSize: number, minSize: number): Effect.Effect<void> =>
      Effect.uninterruptible(
        Effect.all(
          [
            keepers.permits.resize(maxSize),
            admission.resize(maxSize),
            engine.transition((state, now) => state.resize(maxSize, minSize, now))
          ],
          { discard: true }
        )
      )
    return { engine, lender: new Lender(engine, admission), firstConnect: keepers.firstConnect, resize }
  }).pipe(Effect.annotateLogs("pool", settings.name), closeOnError)
