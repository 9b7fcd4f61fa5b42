import { Effect, Exit, Fiber as Fibers, type Scope } from "effect"
import { type Fiber, interruptSoon, makeLatch } from "#effect"
import type { Latch } from "../effect/shapes.js"
import type { Background } from "../pool/Background.js"

/** Cancels come in storms, and a login for each would add to the overload that caused them. */
const LINGER = 1_000

interface Side<S> {
  readonly keeper: Fiber
  readonly dialled: Latch
  /** Set when `dialled` opens. */
  result?: Exit.Exit<S, unknown>
  users: number
  used: boolean
}

/** At most one extra session on each server, for asking about the pool's own. It closes when nobody needs it. */
export class SideSessions<S extends { readonly failure: unknown }> {
  private readonly sides = new Map<string, Side<S>>()

  constructor(private readonly background: Background) {}

  get close(): Effect.Effect<void> {
    return Effect.suspend(() => Fibers.interruptAll([...this.sides.values()].map(({ keeper }) => keeper)))
  }

  use<A>(
    key: string,
    dial: Effect.Effect<S, unknown, Scope.Scope>,
    f: (session: S) => Effect.Effect<A, unknown>
  ): Effect.Effect<A, unknown> {
    const join = Effect.sync(() => {
      const known = this.sides.get(key)
      const side =
        known && !(known.result?._tag === "Success" && known.result.value.failure) ? known : this.open(key, dial)
      side.users++
      side.used = true
      return side
    })
    return Effect.acquireUseRelease(
      join,
      // A user is interrupted when its time is up, and then the session cannot be trusted to answer.
      (side) =>
        Effect.onInterrupt(
          Effect.flatMap(
            Effect.flatMap(side.dialled.await, () => side.result!),
            f
          ),
          () => Effect.sync(() => interruptSoon(this.drop(key, side).keeper))
        ),
      (side) => Effect.sync(() => side.users--)
    )
  }

  private drop(key: string, side: Side<S>): Side<S> {
    if (this.sides.get(key) === side) this.sides.delete(key)
    side.result ??= Exit.fail("the server did not answer")
    side.dialled.open()
    return side
  }

  private open(key: string, dial: Effect.Effect<S, unknown, Scope.Scope>): Side<S> {
    const keep = Effect.gen(function* () {
      side.result = yield* Effect.exit(dial)
      side.dialled.open()
      while (Exit.isSuccess(side.result) && (side.used || side.users > 0)) {
        side.used = false
        yield* Effect.sleep(LINGER)
      }
    })
    const life = Effect.scoped(
      Effect.ensuring(
        keep,
        Effect.sync(() => this.drop(key, side))
      )
    )
    const side: Side<S> = { keeper: this.background.fork(life), dialled: makeLatch(), users: 0, used: true }
    this.sides.set(key, side)
    return side
  }
}
