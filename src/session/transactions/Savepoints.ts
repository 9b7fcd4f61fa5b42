// A rollback to a savepoint undoes everything sent after it, whichever fiber sent it. Two rules keep that safe:
// - Nested transactions with the same parent run one at a time.
// - A plain write from outside a nested transaction does not wait, since that could deadlock. If a rollback undoes
//   such a write, the COMMIT is refused.
import { Effect, Exit } from "effect"
import { type Fiber, makeLocal, makeSemaphore, type Semaphore, withFiber } from "#effect"
import type { Local } from "../../effect/shapes.js"
import { Latch } from "../../pool/Latch.js"
import type { Traits } from "../../sqltext/classify.js"
import { type QueryError, refused } from "../QueryError.js"
import { NamePool } from "../statements/NamePool.js"

/** One nested transaction. Where a `Savepoint` says who sent a statement, `undefined` is the outermost transaction. */
export interface Savepoint {
  readonly name: string
  readonly owner: Savepoints
  /** The nested transaction in which it began, which may be on another connection. */
  readonly outer: Savepoint | undefined
  /** It is `pending` until its SAVEPOINT statement is queued. */
  state: "pending" | "open" | "rolled back"
  /** Who wrote from outside it while it was open. */
  readonly outsideWriters: Set<Savepoint | undefined>
  readonly childLock: Semaphore
  readonly ended: Latch
}

export const currentSavepoint: Local<Savepoint, Fiber> = makeLocal("effect-connection-pool/Savepoint")

/** The first of `savepoint` and those round it that passes the test. */
const findOutwards = (savepoint: Savepoint | undefined, test: (it: Savepoint) => boolean): Savepoint | undefined =>
  savepoint === undefined || test(savepoint) ? savepoint : findOutwards(savepoint.outer, test)

export const isUndone = (savepoint: Savepoint | undefined): boolean =>
  findOutwards(savepoint, (it) => it.state === "rolled back") !== undefined

/** Runs `effect` as a part of `savepoint`, unless its fiber is there already. */
export const insideSavepoint = <A, E, R>(
  savepoint: Savepoint | undefined,
  effect: Effect.Effect<A, E, R>
): Effect.Effect<A, E, R> =>
  currentSavepoint.update(effect, (own) =>
    !savepoint || findOutwards(own, (it) => it === savepoint) ? own : savepoint
  )

const LOST_WORK =
  "The transaction was not committed: a nested transaction was rolled back while a statement outside it was writing, " +
  "and has undone that too. Run them one after the other, or give that statement a nested transaction of its own. " +
  "A call on a raw client counts as outside, unless that client was taken inside the nested transaction."

/** The nested transactions of one loan. */
export class Savepoints {
  private readonly names = new NamePool("effect_connection_pool")
  private readonly running = new Set<Savepoint>()
  /** Who has had a write undone by somebody else's rollback. */
  private readonly undoneWriters = new Set<Savepoint | undefined>()
  /** The `childLock` of the outermost transaction. */
  private readonly childLock = makeSemaphore(1)
  /** Held for the moment in which a nested transaction starts, and by `withoutNewSavepoints`. */
  private readonly startLock = makeSemaphore(1)

  /** Runs a nested transaction in its turn. `run` is all of it, from its SAVEPOINT to its release or rollback. */
  nest<A, E, R>(run: (name: string) => Effect.Effect<A, E, R>): Effect.Effect<A, E, R> {
    return withFiber((fiber) => {
      const outer = currentSavepoint.get(fiber)
      const { childLock } = findOutwards(outer, (it) => it.owner === this) ?? { childLock: this.childLock }
      const whole = Effect.acquireUseRelease(
        this.startLock.withPermits(1)(Effect.sync(() => this.start(outer))),
        (own) => currentSavepoint.update(run(own.name), () => own),
        (own, exit) => Effect.sync(() => this.end(own, exit))
      )
      return childLock.withPermits(1)(whole)
    })
  }

  private start(outer: Savepoint | undefined): Savepoint {
    const savepoint: Savepoint = {
      name: this.names.take(),
      owner: this,
      outer,
      state: "pending",
      outsideWriters: new Set(),
      childLock: makeSemaphore(1),
      ended: new Latch()
    }
    this.running.add(savepoint)
    return savepoint
  }

  private end(savepoint: Savepoint, exit: Exit.Exit<unknown, unknown>): void {
    if (Exit.isFailure(exit)) this.noteRollback(savepoint)
    this.running.delete(savepoint)
    this.names.giveBack(savepoint.name)
    savepoint.ended.open()
  }

  /** Call it for each statement as that is queued. Gives an error for a COMMIT that would hide an undone write. */
  note(traits: Traits, fiber: Fiber): QueryError | undefined {
    const own = currentSavepoint.get(fiber)
    if (own && this.running.has(own)) {
      if (traits.verb === "savepoint") own.state = "open"
      if (traits.verb === "rollback") this.noteRollback(own)
    }
    this.noteWrite(traits, own)
    // A writer that was rolled back itself has lost nothing.
    const losesWork = traits.commits && [...this.undoneWriters].some((writer) => !isUndone(writer))
    return losesWork ? refused(LOST_WORK) : undefined
  }

  noteWrite(traits: Traits, writer: Savepoint | undefined): void {
    if (!traits.mayWrite) return
    for (const other of this.runningBeside(writer)) if (other.state === "open") other.outsideWriters.add(writer)
  }

  private noteRollback(savepoint: Savepoint): void {
    savepoint.state = "rolled back"
    for (const writer of savepoint.outsideWriters) this.undoneWriters.add(writer)
  }

  /** Keeps nested transactions from starting while `f` runs. `f` is told whether another fiber is in one already. */
  withoutNewSavepoints<A, E>(f: (othersRunning: boolean) => Effect.Effect<A, E>): Effect.Effect<A, E> {
    const run = withFiber((fiber) => f(this.runningBeside(currentSavepoint.get(fiber)).length > 0))
    return this.startLock.withPermits(1)(run)
  }

  /** Waits for the newest running nested transaction that `fiber` is not in. `undefined` if there is none. */
  awaitOther(fiber: Fiber): Effect.Effect<void> | undefined {
    return this.runningBeside(currentSavepoint.get(fiber)).at(-1)?.ended.await
  }

  /** The running nested transactions, other than `own` and those round it. */
  private runningBeside(own: Savepoint | undefined): Array<Savepoint> {
    return [...this.running].filter((other) => !findOutwards(own, (it) => it === other))
  }
}
