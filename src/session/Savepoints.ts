// A rollback to a savepoint undoes all that came after it, also what a fiber outside that nested transaction wrote.
// To make that fiber wait could deadlock, so the loss is noticed instead, and the transaction does not commit.
import { Effect, Exit } from "effect"
import { type Fiber, makeLocal, withFiber } from "#effect"
import type { Local } from "../effect/shapes.js"
import type { Traits } from "../sqltext/classify.js"
import { type QueryError, refused } from "./QueryError.js"

interface Savepoint {
  readonly outer: Savepoint | undefined
  state: "coming" | "open" | "rolled back"
  /** Where the fibers were that wrote from outside while it was open. */
  readonly bystanders: Set<Savepoint | undefined>
}

const currentSavepoint: Local<Savepoint, Fiber> = makeLocal("effect-connection-pool/OwnSavepoint")

const isWithin = (inner: Savepoint | undefined, test: (savepoint: Savepoint) => boolean): boolean =>
  inner !== undefined && (test(inner) || isWithin(inner.outer, test))

const LOST_WORK =
  "The transaction was not committed: a nested transaction was rolled back while a statement outside it was writing, " +
  "and has undone that too. Run them one after the other, or give that statement a nested transaction of its own."

/** The nested transactions of one loan. */
export class Savepoints {
  private readonly running = new Set<Savepoint>()
  private readonly undone = new Set<Savepoint | undefined>()

  /** `nested` is a whole nested transaction, with its SAVEPOINT and its rollback. */
  watch<A, E, R>(nested: Effect.Effect<A, E, R>): Effect.Effect<A, E, R> {
    const enter = withFiber((fiber) => {
      const own: Savepoint = { outer: currentSavepoint.get(fiber), state: "coming", bystanders: new Set() }
      this.running.add(own)
      return Exit.succeed(own)
    })
    return Effect.acquireUseRelease(
      enter,
      (own) => currentSavepoint.update(nested, () => own),
      (own, exit) => Effect.sync(() => (Exit.isFailure(exit) && this.rollBack(own), this.running.delete(own)))
    )
  }

  /** Sees each statement as it is queued. Gives the error for a COMMIT that would hide a loss. */
  note(traits: Traits, fiber: Fiber): QueryError | undefined {
    const own = currentSavepoint.get(fiber)
    const isOurs = own !== undefined && this.running.has(own)
    if (isOurs && traits.verb === "savepoint") own.state = "open"
    if (isOurs && traits.verb === "rollback") this.rollBack(own)
    for (const other of this.running) {
      if (other.state === "open" && !isWithin(own, (it) => it === other) && traits.mayWrite) other.bystanders.add(own)
    }
    const isMissed = (writer: Savepoint | undefined): boolean => !isWithin(writer, (it) => it.state === "rolled back")
    return traits.commits && [...this.undone].some(isMissed) ? refused(LOST_WORK) : undefined
  }

  private rollBack(savepoint: Savepoint): void {
    savepoint.state = "rolled back"
    for (const writer of savepoint.bystanders) this.undone.add(writer)
  }
}
