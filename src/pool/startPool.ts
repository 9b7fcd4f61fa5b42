import { Deferred, Effect, type Scope } from "effect"
import { metrics } from "#effect"
import { PoolState } from "../core/PoolState.js"
import { Monitor } from "../diagnostics/Monitor.js"
import type { Stats } from "../diagnostics/Stats.js"
import type { Settings } from "../options/settings.js"
import type { Background } from "./Background.js"
import type { ConnectionKind } from "./ConnectionKind.js"
import type { ConnectError } from "./errors.js"
import { expose, type PublicPool } from "./expose.js"
import { closeOnError, supervise } from "./fibers.js"
import { readStats } from "./inspect.js"
import { Keepers } from "./Keepers.js"
import { Lender } from "./Lender.js"
import type { Parts } from "./parts.js"
import { connectError, Rejections } from "./Rejections.js"
import { Timers } from "./Timers.js"

export type { Taker } from "./Lender.js"

/** All that the layers above may do with a pool. */
export interface RunningPool<C, A>
  extends Pick<Lender<A>, "use" | "get" | "take">, Pick<Timers, "pingIdle" | "stirring"> {
  readonly pool: PublicPool<A>
  readonly settings: Settings
  readonly background: Background
  /** The result of the first attempt to connect. */
  readonly firstConnect: Effect.Effect<void, unknown>
  readonly stats: () => Stats
  readonly connections: () => Array<C>
  /** How many borrowed connections are past their lifetime. */
  readonly expired: () => number
}

export const startPool = <C, A>(
  settings: Settings,
  kind: ConnectionKind<C, A>,
  background: Background
): Effect.Effect<RunningPool<C, A>, ConnectError, Scope.Scope> =>
  Effect.gen(function* () {
    const { name, maxSize, minSize = maxSize } = settings
    const parts: Parts = {
      settings,
      // Only the kind looks inside a connection, and it gets back what it gave.
      kind: kind as ConnectionKind,
      background,
      monitor: new Monitor(name, yield* metrics, settings.moreSeries),
      state: new PoolState({ ...settings, minSize, canPing: kind.ping !== undefined }, kind.isAnswered),
      transition: (change) => {
        change(background.now())
        lender.flush()
      }
    }
    const { state, monitor, transition } = parts
    const firstConnect = yield* Deferred.make<void, unknown>()
    const keepers = new Keepers(parts, firstConnect)
    const timers = new Timers(parts)
    const rejections = new Rejections(parts)
    const lender: Lender<A> = new Lender(parts, keepers, timers, rejections)

    // Finalizers run last first, so these two timers go on while the pool drains.
    if (settings.leakTimeout < Infinity) yield* supervise("leak timer", timers.leaks())
    if (kind.ping && settings.heartbeatInterval < Infinity) yield* supervise("heartbeat", timers.heartbeat())
    yield* Effect.addFinalizer(() => Effect.map(keepers.shutDown(), () => monitor.retire()))
    if (kind.packets) yield* supervise("watch for late reads", lender.sharing.watch.step)
    yield* supervise("alarm", timers.alarm(rejections))
    if (settings.failFast) {
      transition((now) => state.resize(maxSize, 1, now))
      yield* Effect.mapError(Deferred.await(firstConnect), (cause) => connectError(name, cause))
    }
    transition((now) => state.resize(maxSize, minSize, now))

    return {
      settings,
      background,
      pool: expose(parts, lender, keepers, rejections),
      use: lender.use,
      get: lender.get,
      take: lender.take,
      pingIdle: timers.pingIdle,
      stirring: timers.stirring,
      firstConnect: Deferred.await(firstConnect),
      stats: () => readStats(parts),
      connections: () => [...keepers.connections.values()] as Array<C>,
      expired: () => state.loans.filter(({ slot }) => slot!.expiresAt <= background.now()).length
    }
  }).pipe(Effect.annotateLogs("pool", settings.name), closeOnError)
