// A rollback to a savepoint undoes all that came after it, also what a fiber outside that nested transaction wrote.
// To make that fiber wait could deadlock, so the loss is noticed instead, and the transaction does not commit.
import { Effect, Exit } from "effect"
import { type Fiber, makeLocal, makeSemaphore, withFiber } from "#effect"
import type { Local } from "../../effect/shapes.js"
import { Latch } from "../../pool/Latch.js"
import type { Traits } from "../../sqltext/classify.js"
import { type QueryError, refused } from "../QueryError.js"

export interface Savepoint {
  readonly outer: Savepoint | undefined
  state: "coming" | "open" | "rolled back"
  /** Where the fibers were that wrote from outside while it was open. */
  readonly bystanders: Set<Savepoint | undefined>
  readonly ended: Latch
}

export const currentSavepoint: Local<Savepoint, Fiber> = makeLocal("effect-connection-pool/OwnSavepoint")

const isWithin = (inner: Savepoint | undefined, test: (savepoint: Savepoint) => boolean): boolean =>
  inner !== undefined && (test(inner) || isWithin(inner.outer, test))

export const isUndone = (savepoint: Savepoint | undefined): boolean =>
  isWithin(savepoint, (it) => it.state === "rolled back")

const LOST_WORK =
  "The transaction was not committed: a nested transaction was rolled back while a statement outside it was writing, " +
  "and has undone that too. Run them one after the other, or give that statement a nested transaction of its own. " +
  "A call on a raw client counts as outside, unless that client was taken inside the nested transaction."

/** The nested transactions of one loan. */
export class Savepoints {
  private readonly running = new Set<Savepoint>()
  private readonly undone = new Set<Savepoint | undefined>()
  private readonly entry = makeSemaphore(1)

  /** `nested` is a whole nested transaction, with its SAVEPOINT and its rollback. */
  watch<A, E, R>(nested: Effect.Effect<A, E, R>): Effect.Effect<A, E, R> {
    const enter = withFiber((fiber) => {
      const own: Savepoint = {
        outer: currentSavepoint.get(fiber),
        state: "coming",
        bystanders: new Set(),
        ended: new Latch()
      }
      this.running.add(own)
      return Exit.succeed(own)
    })
    return Effect.acquireUseRelease(
      this.entry.withPermits(1)(enter),
      (own) => currentSavepoint.update(nested, () => own),
      (own, exit) =>
        Effect.sync(() => {
          if (Exit.isFailure(exit)) this.rollBack(own)
          this.running.delete(own)
          own.ended.open()
        })
    )
  }

  /** Sees each statement as it is queued. Gives the error for a COMMIT that would hide a loss. */
  note(traits: Traits, fiber: Fiber): QueryError | undefined {
    const own = currentSavepoint.get(fiber)
    const isOurs = own !== undefined && this.running.has(own)
    if (isOurs && traits.verb === "savepoint") own.state = "open"
    if (isOurs && traits.verb === "rollback") this.rollBack(own)
    this.noteWrite(traits, own)
    return traits.commits && [...this.undone].some((writer) => !isUndone(writer)) ? refused(LOST_WORK) : undefined
  }

  /** `own` is where the statement's caller is. */
  noteWrite(traits: Traits, own: Savepoint | undefined): void {
    for (const other of this.beside(own)) if (other.state === "open" && traits.mayWrite) other.bystanders.add(own)
  }

  /** Runs `f` while no nested transaction can begin. It is told whether one is under way beside the fiber. */
  whileSteady<A, E>(f: (isBeside: boolean) => Effect.Effect<A, E>): Effect.Effect<A, E> {
    return this.entry.withPermits(1)(withFiber((fiber) => f(this.beside(currentSavepoint.get(fiber)).length > 0)))
  }

  /** Ends when the innermost nested transaction beside the fiber does. Without one there is nothing to wait for. */
  endBeside(fiber: Fiber): Effect.Effect<void> | undefined {
    return this.beside(currentSavepoint.get(fiber)).at(-1)?.ended.await
  }

  private beside(own: Savepoint | undefined): Array<Savepoint> {
    return [...this.running].filter((other) => !isWithin(own, (it) => it === other))
  }

  private rollBack(savepoint: Savepoint): void {
    savepoint.state = "rolled back"
    for (const writer of savepoint.bystanders) this.undone.add(writer)
  }
}
