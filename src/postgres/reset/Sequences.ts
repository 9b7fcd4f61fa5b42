import type { TextRow } from "../../session/Wire.js"
import type { Traits } from "../../sqltext/classify.js"
import type { Question } from "../connect/askEach.js"

export const COUNT_SEQUENCES: Question = {
  text: "SELECT pg_catalog.count(*), pg_catalog.bool_or(seqcache > 1) FROM pg_catalog.pg_sequence",
  columns: 2
}

export const FOUND_CACHE = "effect-connection-pool: harmless; it keeps the cache of sequence"
/** Fails if any sequence has a cache, so that the server skips the `DISCARD SEQUENCES` behind it. */
export const CHECK_SEQUENCES = `SELECT ('${FOUND_CACHE} ' || seqrelid)::int FROM pg_catalog.pg_sequence WHERE seqcache > 1`

/** The check reads every sequence's row, so in a database with more than this it is not part of every cleaning. */
const ROWS_FOR_EACH_CLEANING = 200

/**
 * `DISCARD SEQUENCES` makes a session forget `currval` and `lastval`, but also throws away the values that a sequence
 * with `CACHE` has set aside. After every loan, that would soon exhaust it. So it is left out where there is one.
 */
export class Sequences {
  /** `undefined` on a server that does not list them. */
  private count: number | undefined = undefined
  private cleaningsSinceCheck = 0
  /** The loan may have called `nextval`, so a `currval` could be its own. */
  private loanHasDrawn = false
  #haveCache = false

  get haveCache(): boolean {
    return this.#haveCache
  }

  /** Takes the answer to `COUNT_SEQUENCES`. */
  counted([count, haveCache]: TextRow): void {
    this.count = Number(count)
    this.#haveCache = haveCache === "t"
  }

  foundCache(): void {
    this.#haveCache = true
  }

  /** Call it once for each cleaning. */
  isCheckDue(schemaMayHaveChanged: boolean): boolean {
    if (this.count === undefined) return false
    const isDue = schemaMayHaveChanged || ++this.cleaningsSinceCheck * ROWS_FOR_EACH_CLEANING >= this.count
    if (isDue) this.cleaningsSinceCheck = 0
    return isDue
  }

  note(traits: Traits): void {
    if (this.#haveCache) this.loanHasDrawn ||= traits.drawsFromSequence
  }

  /** The error for a statement that would read an earlier borrower's value. */
  refusal(traits: Traits): Error | undefined {
    if (!this.#haveCache || this.loanHasDrawn || !traits.callsCurrval || traits.drawsFirst) return undefined
    const message =
      "currval or lastval could give an earlier borrower's value here, since this loan has not yet written or called " +
      "nextval. Use RETURNING, or read it after the INSERT on the same connection."
    return Object.assign(new Error(message), { code: "55000" })
  }

  endLoan(): void {
    this.loanHasDrawn = false
  }
}
