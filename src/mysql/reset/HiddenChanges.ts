import type { Done, Statement } from "../../session/Wire.js"
import type { Traits } from "../../sqltext/classify.js"
import type { Pipeline } from "../protocol/Pipeline.js"
import { assignsVariable } from "./repeats.js"

/**
 * Finds the statements of a set-up that changed the session though their text does not show it, such as an INSERT whose
 * trigger sets a variable. Only the server can tell.
 */
export class HiddenChanges {
  private readonly statements = new WeakSet<Statement>()

  constructor(private readonly pipeline: Pipeline) {}

  /** Call this before the statement is sent. Gives what to call in place of `done`. */
  watch<Result>(statement: Statement, traits: Traits, done: Done<Result>): Done<Result> {
    if (!traits.ordinary || assignsVariable.test(statement.text)) return done
    const { pipeline } = this
    const changesBefore = pipeline.sessionChanges
    return (error, result) => {
      if (error) return done(error)
      // Oracle's MySQL reports no change along with rows, but keeps it for its next OK packet.
      pipeline.refreshStatus(() => {
        if (pipeline.sessionChanges > changesBefore) this.statements.add(statement)
        done(undefined, result)
      })
    }
  }

  has(statement: Statement): boolean {
    return this.statements.has(statement)
  }
}
