import { parse } from "../protocol/messages.js"
import type { GuardSql } from "./guardSql.js"

/** A statement that a connection may keep prepared, for as long as its guard holds. */
export interface Preparable {
  /** For the unnamed statement. */
  readonly parse: Buffer
  /** Its SQL, if it is a read that leaves its parameters' types to the server. */
  readonly text?: string | undefined
  readonly guard: SchemaGuard
}

/** Says whether proofs still hold. Statements that reach the same objects have the same guard. */
export class SchemaGuard {
  /** False for good, once any connection has seen a change. */
  holds = true
  /** The pages that the smallest table had when a read's plan was accepted. With fewer, the plan may become a scan. */
  smallestTable = 0
  /**
   * One of its statements calls a function or makes a cast. No lock protects those, so another client could add one and
   * drop it again before the guard looks.
   */
  watchesCode = false
  readonly reporting: Preparable
  readonly failing: Preparable
  readonly ofNames: Preparable

  constructor(sql: GuardSql) {
    this.reporting = { parse: parse("", sql.reporting), guard: this }
    this.failing = { parse: parse("", sql.failing), guard: this }
    this.ofNames = { parse: parse("", sql.ofNames), guard: this }
  }
}
