import type { SqlError } from "@effect/sql/SqlError"
import { Effect, Exit, Mailbox, Option, RcRef, type Scope, Stream } from "effect"
import pg from "pg"
import type { PgOptions } from "../../postgres/options.js"
import { type LentPg, type RunningPg, startPg } from "../../postgres/start.js"
import { isConnectionPoolError } from "../../pool/errors.js"
import { within } from "../../pool/fibers.js"
import { toSqlError } from "../errors.js"

export type ChannelEvent =
  /** The server is delivering from now on. */
  | { readonly _tag: "Listening" }
  | { readonly _tag: "Notification"; readonly payload: string }
  /** The connection was lost and is back. What was sent meanwhile is gone, so read the present state again. */
  | { readonly _tag: "Gap" }

interface Subscriber {
  readonly channel: string
  readonly mailbox: Mailbox.Mailbox<ChannelEvent, SqlError>
  /** The connection on which it last began to listen. */
  lent: LentPg | undefined
}

const RETRY_PAUSE = 250

/** All channels share one connection outside the pool, which is open while anybody listens. */
export const makeNotifications = <R>(
  options: PgOptions<R>
): Effect.Effect<(channel: string) => Stream.Stream<ChannelEvent, SqlError>, never, R | Scope.Scope> =>
  Effect.gen(function* () {
    const subscribers = new Set<Subscriber>()
    const changed = Effect.unsafeMakeLatch()
    const fail = (subscriber: Subscriber, error: SqlError): void => {
      subscribers.delete(subscriber)
      subscriber.mailbox.unsafeDone(Exit.fail(error))
    }

    /** Makes what the server sends match what the subscribers want. */
    const reconcile = (lent: LentPg, channels: Set<string>): Effect.Effect<void, unknown> =>
      Effect.gen(function* () {
        for (const subscriber of subscribers) {
          if (subscriber.lent === lent) continue
          const result = yield* Effect.either(lent.query(`LISTEN ${pg.escapeIdentifier(subscriber.channel)}`))
          if (result._tag === "Right") {
            channels.add(subscriber.channel)
            subscriber.mailbox.unsafeOffer({ _tag: subscriber.lent ? "Gap" : "Listening" })
            subscriber.lent = lent
          } else if (result.left.reason === "rejected") {
            fail(subscriber, toSqlError(result.left))
          } else {
            return yield* result.left
          }
        }
        const wanted = new Set([...subscribers].map(({ channel }) => channel))
        for (const channel of channels) {
          if (!wanted.has(channel) && channels.delete(channel))
            yield* lent.query(`UNLISTEN ${pg.escapeIdentifier(channel)}`)
        }
      })

    const serve = ({ engine }: RunningPg, lent: LentPg): Effect.Effect<never, unknown> =>
      Effect.gen(function* () {
        const { heartbeatInterval, pingTimeout } = engine.settings
        const channels = new Set<string>()
        lent.client.on("end", () => changed.unsafeOpen())
        lent.client.on("notification", ({ channel, payload = "" }) => {
          for (const subscriber of subscribers) {
            if (subscriber.channel === channel) subscriber.mailbox.unsafeOffer({ _tag: "Notification", payload })
          }
        })
        while (true) {
          changed.unsafeClose()
          yield* reconcile(lent, channels)
          const woken = yield* Effect.timeoutOption(changed.await, heartbeatInterval)
          // A silent socket and a quiet channel look alike until something is sent.
          if (Option.isNone(woken) || lent.session.failure) {
            yield* Effect.flatten(within(pingTimeout, "The ping", engine.kind.ping!(lent.session)))
          }
        }
      }).pipe(Effect.onError(() => Effect.sync(() => lent.session.spoil())))

    const listener = yield* RcRef.make({
      acquire: Effect.gen(function* () {
        const name = `${options.name ?? "default"}-listen`
        const own = { name, maxSize: 1, minSize: 0, failFast: false, leakTimeout: Infinity, instances: undefined }
        const running = yield* Effect.orDie(startPg({ ...options, ...own }))
        const afterFailure = (error: unknown): Effect.Effect<void> => {
          // Those who were listening wait for the server to return. Those who never were are told.
          for (const subscriber of subscribers) {
            if (!subscriber.lent && isConnectionPoolError(error)) fail(subscriber, toSqlError(error))
          }
          return isConnectionPoolError(error) ? Effect.sleep(RETRY_PAUSE) : Effect.void
        }
        const session = Effect.catchAll(
          running.lender.use(undefined, (lent) => serve(running, lent)),
          afterFailure
        )
        yield* Effect.forkScoped(Effect.interruptible(Effect.forever(session)))
      })
    })

    return (channel) =>
      Stream.unwrapScoped(
        Effect.gen(function* () {
          const subscriber: Subscriber = {
            channel,
            mailbox: yield* Mailbox.make<ChannelEvent, SqlError>(),
            lent: undefined
          }
          const announce = (change: () => unknown): Effect.Effect<void> =>
            Effect.zipRight(Effect.sync(change), changed.open)
          yield* Effect.acquireRelease(
            announce(() => subscribers.add(subscriber)),
            () => announce(() => subscribers.delete(subscriber))
          )
          yield* RcRef.get(listener)
          return Mailbox.toStream(subscriber.mailbox)
        })
      )
  })
