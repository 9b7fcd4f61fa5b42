import { Effect, Exit, type Scope } from "effect"
import { metrics } from "#effect"
import { PoolState } from "../core/PoolState.js"
import type { SitedLoan } from "../diagnostics/judge.js"
import type { Tally } from "../diagnostics/Loops.js"
import { openMeters, type OpenSeries } from "../diagnostics/metrics.js"
import { Monitor } from "../diagnostics/Monitor.js"
import { takeLabel } from "../diagnostics/names.js"
import type { Stats } from "../diagnostics/Stats.js"
import { checkReserves } from "../options/lanes.js"
import type { Settings } from "../options/settings.js"
import type { Background } from "./Background.js"
import type { ConnectionKind } from "./ConnectionKind.js"
import type { ConnectError, PoolConfigError } from "./errors.js"
import { expose, type PublicPool } from "./expose.js"
import { readStats, reportLoan, reportSpending } from "./inspect.js"
import { ConnectionWorkers } from "./ConnectionWorkers.js"
import { Lender } from "./Lender.js"
import type { CallerLoan, Parts } from "./parts.js"
import { checkOptions } from "./readOptions.js"
import { Recorder } from "./Recorder.js"
import { connectError, Rejections } from "./Rejections.js"
import { SharedBudget } from "./SharedBudget.js"
import { SiteSampler } from "./SiteSampler.js"
import { Timers } from "./Timers.js"

export type { End, Taker } from "./Lender.js"

/** All that the layers above may do with a pool. */
export interface RunningPool<C, A> extends Pick<Lender<A>, "use" | "get" | "take"> {
  readonly sites: SiteSampler
  readonly timers: Pick<Timers, "add" | "pingIdle" | "untilActive" | "nextStarvation" | "wakeIfStarved">
  readonly pool: PublicPool<A>
  readonly settings: Settings
  readonly background: Background
  /** The result of the first attempt to connect. */
  readonly firstConnect: Effect.Effect<void, unknown>
  readonly stats: () => Stats
  readonly connections: () => Array<C>
  /** Callers wait, or have just been turned away. */
  readonly isStarved: () => boolean
  /** More is known about why they do. */
  reviewIncident(): void
  /** The loan that has this connection. */
  reportOn(connection: C): SitedLoan | undefined
  /** Promise code is getting the result of a borrow that had this tally. */
  noteAnswer(tally: Tally): void
  /** How full it is for a caller of this lane. From 1 upwards the caller has to wait, the longer the higher it is. */
  loadFor(lane: string): number
  /** How many borrowed connections are past their lifetime. */
  expired(): number
}

/** The parts of a pool, wired together. It is a class so that each of thousands of pools is small. */
class Running<C, A> implements RunningPool<C, A> {
  readonly pool: PublicPool<A>
  readonly use: Lender<A>["use"]
  readonly get: Lender<A>["get"]
  readonly take: Lender<A>["take"]
  readonly timers: Timers
  readonly sites: SiteSampler
  readonly #parts: Parts
  readonly #workers: ConnectionWorkers
  readonly #lender: Lender<A>
  readonly #rejections: Rejections

  constructor(
    readonly settings: Settings,
    kind: ConnectionKind,
    readonly background: Background,
    openSeries: OpenSeries,
    label: string
  ) {
    const { maxSize, minSize = maxSize, moreSeries } = settings
    const budget = SharedBudget.of(settings.budget)
    const sinks = moreSeries ? [openSeries, moreSeries] : [openSeries]
    const state = new PoolState<CallerLoan>({ ...settings, minSize, canPing: kind.ping !== undefined }, kind.isAnswered)
    const parts: Parts = (this.#parts = {
      settings,
      kind,
      background,
      budget,
      monitor: new Monitor(budget ? budget.meters.open(label, sinks) : openMeters(label, sinks), state),
      state,
      transition: (change) => {
        const now = background.now()
        parts.monitor.advance(now)
        change(now)
        lender.flush()
      }
    })
    const recorder = new Recorder(parts)
    const workers = (this.#workers = new ConnectionWorkers(parts, recorder))
    const timers = (this.timers = new Timers(parts, recorder))
    const rejections = (this.#rejections = new Rejections(parts, recorder))
    const lender: Lender<A> = (this.#lender = new Lender(parts, workers, timers, rejections))
    if (budget) {
      parts.state.join(budget.core, background.now, {
        flush: () => lender.flush(),
        report: () => reportSpending(parts)
      })
    }
    timers.add("leak timer", () => timers.leaks())
    timers.add("recorder", () => recorder.step())
    if (kind.ping && settings.heartbeatInterval < Infinity) timers.add("heartbeat", () => timers.heartbeat())
    timers.add("alarm", () => timers.alarm(rejections, lender.batcher))
    this.sites = new SiteSampler(parts, recorder)
    this.pool = expose(parts, lender, workers, recorder, this.sites)
    ;({ use: this.use, get: this.get, take: this.take } = lender)
  }

  get firstConnect(): Effect.Effect<void, unknown> {
    return this.#workers.firstConnect
  }

  readonly stats = (): Stats => readStats(this.#parts)

  readonly connections = (): Array<C> => [...this.#workers.connections.values()] as Array<C>

  readonly isStarved = (): boolean => this.timers.recorder.isStarved(this.background.now())

  reviewIncident(): void {
    this.#rejections.forget()
    this.timers.recorder.review(this.background.now())
  }

  reportOn(connection: C): SitedLoan | undefined {
    const loan = this.#parts.state.loans.find(({ lent }) => lent?.connection === connection)
    return loan && reportLoan(this.#parts, loan, undefined, this.background.now())
  }

  noteAnswer(tally: Tally): void {
    this.#lender.noteAnswer(tally)
  }

  loadFor(name: string): number {
    const { lanes, lent, demand, limits } = this.#parts.state
    const [lane, { maxSize }] = [lanes.find(name), limits]
    const hasRoom = lent + demand < maxSize && !lanes.wouldHoldBack(lane, maxSize)
    return hasRoom ? (lent + demand) / maxSize : 1 + lane.waiting / maxSize
  }

  expired(): number {
    return this.#parts.state.loans.filter(({ slot }) => slot!.expiresAt <= this.background.now()).length
  }

  /** Opens the first connections, and with `failFast` waits for one. */
  start(): Effect.Effect<void, ConnectError> {
    const { settings, state, transition, budget } = this.#parts
    const { name, maxSize, minSize = maxSize, connectTimeout } = settings
    const keep = (minSize: number): void => {
      transition((now) => state.resize(maxSize, minSize, now))
      budget?.warnIfFloorsDoNotFit(this.background)
    }
    if (!settings.failFast) return Effect.sync(() => keep(minSize))
    keep(1)
    const connected = Effect.interruptible(this.firstConnect)
    // A budget closes other pools' connections only for a waiting caller, so the first connect needs one.
    const asking = budget && Effect.interruptible(this.use(undefined, () => Effect.void, connectTimeout))
    return Effect.mapBoth(asking ? Effect.raceFirst(connected, asking) : connected, {
      onFailure: (cause) => connectError(name, cause),
      onSuccess: () => keep(minSize)
    })
  }

  close(): Effect.Effect<void> {
    const { state, monitor } = this.#parts
    if (state.closed) return Exit.void
    const drained = Effect.flatMap(this.#workers.shutDown(), () => {
      monitor.meters.close()
      this.timers.recorder.end()
      return this.timers.stop()
    })
    return Effect.annotateLogs(drained, "pool", this.settings.name)
  }
}

/** What the pool is called in its metrics and on the server, until the scope closes. */
export const labelFor = ({ name }: Settings): Effect.Effect<string, never, Scope.Scope> =>
  Effect.map(
    Effect.acquireRelease(
      Effect.sync(() => takeLabel(name)),
      ({ giveBack }) => Effect.sync(giveBack)
    ),
    ({ label }) => label
  )

export const startPool = <C, A>(
  settings: Settings,
  kind: ConnectionKind<C, A>,
  background: Background,
  label: string
): Effect.Effect<RunningPool<C, A>, ConnectError | PoolConfigError, Scope.Scope> => {
  const room = SharedBudget.of(settings.budget)?.core.forPools ?? Infinity
  const check = checkOptions({}, () => checkReserves(settings.lanes, room, "its budget has room for"))
  // Only the kind looks inside a connection, and it gets back what it gave.
  const make = Effect.map(
    metrics,
    (series) => new Running<C, A>(settings, kind as ConnectionKind, background, series, label)
  )
  return Effect.tap(
    Effect.andThen(
      check,
      Effect.acquireRelease(make, (running) => running.close())
    ),
    // A pool that fails to start closes at once, rather than with the caller's scope.
    (running) => Effect.onError(running.start(), () => running.close())
  )
}
