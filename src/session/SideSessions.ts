import { Deferred, Effect, Fiber, FiberId, type Scope } from "effect"
import type { Background } from "../pool/Background.js"

/** Cancels come in storms, and a login for each would add to the overload that caused them. */
const LINGER = 1_000

interface Side<S> {
  readonly opening: Deferred.Deferred<S, unknown>
  readonly keeper: Fiber.RuntimeFiber<unknown, unknown>
  session?: S
  users: number
  used: boolean
}

/** At most one extra session on each server, for asking about the pool's own. It closes when nobody needs it. */
export class SideSessions<S extends { readonly failure: unknown }> {
  private readonly sides = new Map<string, Side<S>>()

  constructor(private readonly background: Background) {}

  get close(): Effect.Effect<void> {
    return Effect.suspend(() => Fiber.interruptAll([...this.sides.values()].map(({ keeper }) => keeper)))
  }

  use<A>(
    key: string,
    dial: Effect.Effect<S, unknown, Scope.Scope>,
    f: (session: S) => Effect.Effect<A, unknown>
  ): Effect.Effect<A, unknown> {
    const join = Effect.sync(() => {
      const known = this.sides.get(key)
      const side = known && !known.session?.failure ? known : this.open(key, dial)
      side.users++
      side.used = true
      return side
    })
    return Effect.acquireUseRelease(
      join,
      // A user is interrupted when its time is up, and then the session cannot be trusted to answer.
      (side) => Effect.onInterrupt(Effect.flatMap(side.opening, f), () => this.drop(key, side)),
      (side) => Effect.sync(() => side.users--)
    )
  }

  private drop(key: string, side: Side<S>): Effect.Effect<void> {
    if (this.sides.get(key) === side) this.sides.delete(key)
    return Effect.zipRight(Deferred.fail(side.opening, "the server did not answer"), Fiber.interruptFork(side.keeper))
  }

  private open(key: string, dial: Effect.Effect<S, unknown, Scope.Scope>): Side<S> {
    const opening = Deferred.unsafeMake<S, unknown>(FiberId.none)
    const keep = Effect.gen(this, function* () {
      const result = yield* Effect.exit(dial)
      if (result._tag === "Success") side.session = result.value
      else if (this.sides.get(key) === side) this.sides.delete(key)
      yield* Deferred.done(opening, result)
      while (side.session && (side.used || side.users > 0)) {
        side.used = false
        yield* Effect.sleep(LINGER)
      }
      if (this.sides.get(key) === side) this.sides.delete(key)
    })
    const side: Side<S> = { opening, keeper: this.background.fork(Effect.scoped(keep)), users: 0, used: true }
    this.sides.set(key, side)
    return side
  }
}
