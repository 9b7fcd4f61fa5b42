import { AsyncResource } from "node:async_hooks"
import { Effect, Fiber as Fibers } from "effect"
import { callback, interruptSoon } from "#effect"
import type { RunningCluster } from "../cluster/Cluster.js"
import { type ChannelEvent, warnOfGap } from "../cluster/notifications.js"
import { describeError } from "../diagnostics/words.js"
import { checkOwnOptions } from "../options/names.js"
import { ConnectError, inPlaceOf } from "../pool/errors.js"
import { readOptions } from "../pool/readOptions.js"
import { abortErrorOf, onAbort, reasonIn, type Signals } from "../session/cancel/signals.js"
import type { Calls } from "./Calls.js"

export interface ListenOptions {
  /** The connection was lost and is back. What was sent meanwhile is gone, so read the present state again. */
  readonly onGap?: (() => unknown) | undefined
}

export interface Subscription extends AsyncDisposable {
  /** Nothing is heard after this call. */
  end(this: void): Promise<void>
}

export const POOL_HAS_ENDED = "Cannot use a pool after calling end on the pool"

/** The subscriptions of one Promise pool. Each holds the process open, also while it reconnects. */
export class Subscriptions {
  private readonly open = new Set<Subscription>()

  constructor(
    private readonly running: RunningCluster,
    private readonly calls: Calls
  ) {}

  listen(
    channel: string,
    onPayload: (payload: string) => unknown,
    options: ListenOptions | null,
    signals: Signals = []
  ): Promise<Subscription> {
    const { background, cluster, scope } = this.running
    return new Promise((resolve, reject) => {
      if (typeof channel !== "string" || typeof onPayload !== "function")
        throw new TypeError("pool.listen needs a channel's name, and a function for each payload.")
      readOptions({}, () => checkOwnOptions("listen", options, ["onGap"]))
      if (abortErrorOf(signals)) throw reasonIn(abortErrorOf(signals))
      let isListening = false
      const warn = (what: string, error: unknown): unknown =>
        background.fork(
          Effect.logWarning(`The listener on ${JSON.stringify(channel)} ${what}: ${describeError(error)}.`)
        )
      const onGap = options?.onGap ?? ((): unknown => background.fork(warnOfGap(channel, "onGap")))
      const hear = AsyncResource.bind(async (event: ChannelEvent): Promise<unknown> => {
        if (!this.open.has(subscription)) return
        if (event._tag === "Listening") return ((isListening = true), resolve(subscription))
        return event._tag === "Gap" ? onGap() : onPayload(event.payload)
      })
      const stop = (error: unknown): Promise<void> => {
        if (this.open.delete(subscription)) interruptSoon(fiber)
        reject(error instanceof ConnectError ? inPlaceOf(error, error.cause) : reasonIn(error))
        return ended
      }
      const subscriber = {
        channel,
        // On a later tick, so that the user's code never runs inside the driver's or on a fiber of the pool's.
        hear: (event: ChannelEvent): void =>
          process.nextTick(() => void hear(event).catch((error) => warn("threw", error))),
        fail: (error: unknown): void => {
          if (isListening) warn("has ended", error)
          void stop(error)
        }
      }
      const end = (): Promise<void> => stop(new Error(POOL_HAS_ENDED))
      const subscription: Subscription = { end, [Symbol.asyncDispose]: end }
      this.open.add(subscription)
      const listening = Effect.scoped(
        Effect.andThen(
          cluster.subscribe(subscriber),
          callback(() => {})
        )
      )
      // In the pool's scope, so that it also ends when an Effect program closes a pool that it has shared.
      const fiber = background.fork(
        Effect.acquireUseRelease(Effect.forkIn(Effect.interruptible(listening), scope), Fibers.await, Fibers.interrupt)
      )
      const stopWatching = onAbort(signals, (error) => void stop(error))
      const ended = this.calls
        .keepAliveFor(new Promise<void>((resolve) => fiber.addObserver(() => resolve())))
        .then(() => (stopWatching(), void end()))
    })
  }

  async endAll(): Promise<void> {
    await Promise.all([...this.open].map((subscription) => subscription.end()))
  }
}
