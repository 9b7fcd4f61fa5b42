import { Effect, Option, RcRef, type Scope } from "effect"
import pg from "pg"
import { catchAll } from "#effect"
import type { Pull } from "../effect/shapes.js"
import { isConnectionPoolError } from "../pool/errors.js"
import { awaiting, within } from "../pool/fibers.js"
import { Latch } from "../pool/Latch.js"
import { type LentPg, type PgOptions, type PgSession, type RunningPg, startPg } from "../postgres/start.js"
import { type QueryError, refused } from "../session/QueryError.js"
import { ping } from "../session/upkeep.js"
import { currentSettings } from "../session/settings/withSettings.js"

export type ChannelEvent =
  /** The server is delivering from now on. */
  | { readonly _tag: "Listening" }
  | { readonly _tag: "Notification"; readonly payload: string }
  /** The connection was lost and is back. What was sent meanwhile is gone, so read the present state again. */
  | { readonly _tag: "Gap" }

interface Subscriber {
  readonly channel: string
  readonly hear: (event: ChannelEvent, sender?: number) => void
  /** It hears nothing after this. */
  readonly fail: (error: unknown) => void
}

/** Listens until the scope closes. */
export type Subscribe = (subscriber: Subscriber) => Effect.Effect<void, never, Scope.Scope>

const RETRY_PAUSE = 250

/** The server would cut a longer name short, and nothing sent to the whole one would be heard. */
export const channelRefusal = (channel: string): QueryError | undefined =>
  Buffer.byteLength(channel) > 63 ? refused("A channel's name can have 63 bytes at most.") : undefined

/** The stock `listen` has no event for a gap, so its users get a warning instead. */
export const warnOfGap = (channel: string, remedy = "PgSql.notifications"): Effect.Effect<void> =>
  Effect.logWarning(
    `Listening on ${JSON.stringify(channel)} again after a lost connection; notifications may have been missed. Use ${remedy} to act on gaps.`
  )

/** All channels use one connection outside the pool, which is open while anybody listens. */
export const makeNotifications = <R>(
  options: PgOptions<R>,
  onConnect: (session: PgSession) => void
): Effect.Effect<Subscribe, never, R | Scope.Scope> =>
  Effect.gen(function* () {
    /** Maps each subscriber to the connection on which it last began to listen, or to `undefined` before the first. */
    const subscribers = new Map<Subscriber, LentPg | undefined>()
    const changed = new Latch()
    const fail = (subscriber: Subscriber, error: unknown): void => {
      subscribers.delete(subscriber)
      subscriber.fail(error)
    }

    /** Sends LISTEN and UNLISTEN until `channels`, those of this connection, are the ones that the subscribers want. */
    const reconcile = (lent: LentPg, channels: Set<string>): Effect.Effect<void, unknown> =>
      Effect.gen(function* () {
        for (const [subscriber, last] of subscribers) {
          if (last === lent) continue
          const begin = (): void => {
            channels.add(subscriber.channel)
            if (subscribers.has(subscriber)) subscribers.set(subscriber, lent)
            subscriber.hear({ _tag: last ? "Gap" : "Listening" })
          }
          const listen: Effect.Effect<unknown, QueryError> = channels.has(subscriber.channel)
            ? Effect.void
            : lent.query(`LISTEN ${pg.escapeIdentifier(subscriber.channel)}`)
          yield* Effect.matchEffect(listen, {
            onSuccess: () => Effect.sync(begin),
            onFailure: (error) =>
              error.reason === "rejected" ? Effect.sync(() => fail(subscriber, error)) : Effect.fail(error)
          })
        }
        const wanted = new Set([...subscribers.keys()].map(({ channel }) => channel))
        for (const channel of channels) {
          if (!wanted.has(channel) && channels.delete(channel))
            yield* lent.query(`UNLISTEN ${pg.escapeIdentifier(channel)}`)
        }
      })

    const serve = ({ settings }: RunningPg, lent: LentPg): Effect.Effect<never, unknown> =>
      Effect.gen(function* () {
        const channels = new Set<string>()
        onConnect(lent.session)
        lent.client.on("end", changed.open)
        lent.client.on("notification", ({ channel, payload = "", processId }) => {
          for (const subscriber of subscribers.keys()) {
            if (subscriber.channel === channel) subscriber.hear({ _tag: "Notification", payload }, processId)
          }
        })
        while (true) {
          changed.close()
          yield* reconcile(lent, channels)
          const woken = yield* Effect.timeoutOption(changed.await, settings.heartbeatInterval)
          // A silent socket and a quiet channel look alike until something is sent.
          if (Option.isNone(woken) || lent.session.failure) {
            const pinging = awaiting(() => ping(lent.session))
            yield* Effect.flatten(within(settings.pingTimeout, "The ping", pinging))
          }
        }
      }).pipe(Effect.onError(() => Effect.sync(() => lent.session.closeAfterLoan())))

    const listener = yield* RcRef.make({
      acquire: Effect.gen(function* () {
        const name = `${options.name ?? "default"}-listen`
        const own = {
          name,
          maxSize: 1,
          minSize: 0,
          failFast: false,
          leakTimeout: Infinity,
          instances: undefined,
          lanes: undefined,
          faults: undefined
        }
        const running = yield* Effect.orDie(startPg({ ...options, ...own }, { ignoresSandboxes: true }))
        const afterFailure = (error: unknown): Effect.Effect<void> => {
          if (!isConnectionPoolError(error)) return Effect.void
          // Subscribers that were listening wait for the server to return. Those that never got that far fail.
          for (const [subscriber, last] of subscribers) if (!last) fail(subscriber, error)
          return Effect.sleep(RETRY_PAUSE)
        }
        const serving = running.use(undefined, (lent) => serve(running, lent))
        yield* Effect.forkScoped(
          Effect.interruptible(currentSettings.update(Effect.forever(catchAll(serving, afterFailure)), () => undefined))
        )
      })
    })

    return (subscriber) => {
      const refusal = channelRefusal(subscriber.channel)
      if (refusal) return Effect.sync(() => subscriber.fail(refusal))
      const join = Effect.sync(() => (subscribers.set(subscriber, undefined), changed.open()))
      const leave = Effect.sync(() => (subscribers.delete(subscriber), changed.open()))
      return Effect.acquireRelease(join, () => leave).pipe(Effect.andThen(RcRef.get(listener)))
    }
  })

/** A channel's events, for a stream. */
export const pullEvents = (
  subscribe: Subscribe,
  channel: string
): Effect.Effect<Pull<ChannelEvent, unknown>, never, Scope.Scope> =>
  Effect.suspend(() => {
    const [events, failures, arrived] = [[] as Array<ChannelEvent>, [] as Array<unknown>, new Latch()]
    const pull: Pull<ChannelEvent, unknown> = Effect.suspend(() => {
      if (events.length > 0) return Effect.succeed(events.splice(0))
      arrived.close()
      return failures.length > 0 ? Effect.fail(failures[0]) : Effect.andThen(arrived.await, pull)
    })
    const hear = (event: ChannelEvent): void => (events.push(event), arrived.open())
    const fail = (error: unknown): void => (failures.push(error), arrived.open())
    return Effect.as(subscribe({ channel, hear, fail }), pull)
  })
