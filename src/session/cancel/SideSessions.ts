import { Effect, Exit, Fiber as Fibers, type Scope } from "effect"
import { type Fiber, interruptSoon } from "#effect"
import type { Background } from "../../pool/Background.js"
import { Latch } from "../../pool/Latch.js"
import type { Session } from "../Session.js"

type Dial = Effect.Effect<Session, unknown, Scope.Scope>

/** Cancels come in storms, and a login for each would add to the overload that caused them. */
const LINGER = 1_000

interface Side {
  readonly keeper: Fiber
  readonly dialled: Latch
  /** Set when `dialled` opens. */
  result?: Exit.Exit<Session, unknown>
  users: number
  used: boolean
}

/** At most one extra session on each server, for asking about the pool's own. It closes when nobody needs it. */
export class SideSessions {
  private readonly sides = new Map<string, Side>()

  constructor(private readonly background: Background) {}

  get close(): Effect.Effect<void> {
    return Effect.suspend(() => Fibers.interruptAll([...this.sides.values()].map(({ keeper }) => keeper)))
  }

  use<A>(key: string, dial: Dial, f: (side: Session) => Effect.Effect<A, unknown>): Effect.Effect<A, unknown> {
    const join = Effect.sync(() => {
      const known = this.sides.get(key)
      const isDead = known?.result?._tag === "Success" && known.result.value.failure
      const side = known && !isDead ? known : this.open(key, dial)
      side.users++
      side.used = true
      return side
    })
    const work = (side: Side): Effect.Effect<A, unknown> => {
      const session = Effect.flatMap(side.dialled.await, () => side.result!)
      // A user is interrupted when its time is up, and then the session cannot be trusted to answer.
      const giveUp = Effect.sync(() => interruptSoon(this.drop(key, side).keeper))
      return Effect.onInterrupt(Effect.flatMap(session, f), () => giveUp)
    }
    return Effect.acquireUseRelease(join, work, (side) => Effect.sync(() => side.users--))
  }

  private drop(key: string, side: Side): Side {
    if (this.sides.get(key) === side) this.sides.delete(key)
    side.result ??= Exit.fail("the server did not answer")
    side.dialled.open()
    return side
  }

  private open(key: string, dial: Dial): Side {
    const keep = Effect.gen(function* () {
      side.result = yield* Effect.exit(dial)
      side.dialled.open()
      while (Exit.isSuccess(side.result) && (side.used || side.users > 0)) {
        side.used = false
        yield* Effect.sleep(LINGER)
      }
    })
    const life = keep.pipe(Effect.ensuring(Effect.sync(() => this.drop(key, side))), Effect.scoped)
    const side: Side = { keeper: this.background.fork(life), dialled: new Latch(), users: 0, used: true }
    this.sides.set(key, side)
    return side
  }
}
