import { Effect, Exit, Fiber as Fibers, type Scope } from "effect"
import { type Fiber, interruptSoon } from "#effect"
import type { Background } from "../../pool/Background.js"
import { Latch } from "../../pool/Latch.js"
import type { Session } from "../Session.js"

type Dial = Effect.Effect<Session, unknown, Scope.Scope>

interface Side {
  /** Opens the session, and closes it when it ends. */
  readonly owner: Fiber
  readonly dialled: Latch
  /** Set when `dialled` opens. */
  result?: Exit.Exit<Session, unknown>
  users: number
  /** Since `owner` last looked. */
  wasUsed: boolean
}

/** At most one extra session on each server, outside the pool, for cancels and questions. It closes when unused. */
export class SideSessions {
  private readonly sides = new Map<string, Side>()

  constructor(
    private readonly background: Background,
    /** How long an unused session stays open. */
    private readonly linger: number
  ) {}

  get close(): Effect.Effect<void> {
    return Effect.suspend(() => Fibers.interruptAll([...this.sides.values()].map(({ owner }) => owner)))
  }

  use<A>(key: string, dial: Dial, f: (side: Session) => Effect.Effect<A, unknown>): Effect.Effect<A, unknown> {
    const join = Effect.sync(() => {
      const known = this.sides.get(key)
      const isDead = known?.result?._tag === "Success" && known.result.value.failure
      const side = known && !isDead ? known : this.open(key, dial)
      side.users++
      side.wasUsed = true
      return side
    })
    const work = (side: Side): Effect.Effect<A, unknown> => {
      const session = Effect.flatMap(side.dialled.await, () => side.result!)
      // An interruption means that a deadline has passed. The session may be hanging, so it is closed.
      const giveUp = Effect.sync(() => interruptSoon(this.drop(key, side).owner))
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
    const { linger } = this
    const keepOpen = Effect.gen(function* () {
      side.result = yield* Effect.exit(dial)
      side.dialled.open()
      while (Exit.isSuccess(side.result) && (side.wasUsed || side.users > 0)) {
        side.wasUsed = false
        yield* Effect.sleep(linger)
      }
    })
    const life = keepOpen.pipe(Effect.ensuring(Effect.sync(() => this.drop(key, side))), Effect.scoped)
    const side: Side = { owner: this.background.fork(life), dialled: new Latch(), users: 0, wasUsed: true }
    this.sides.set(key, side)
    return side
  }
}
