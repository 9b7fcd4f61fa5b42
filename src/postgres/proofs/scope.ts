import type { RequestSettings } from "../../session/settings/requestSettings.js"
import { type Step, step } from "../protocol/Request.js"
import { assigningSql } from "../statements/SettingsApplier.js"

/** A request's `role` and `search_path`. They decide what a name means, so a proof holds for one pair of them. */
export class Scope {
  readonly key: string

  constructor(
    private readonly role: string | undefined,
    readonly searchPath: string | undefined
  ) {
    this.key = JSON.stringify([role, searchPath])
  }

  /** Sets the two until the transaction ends. */
  get apply(): Step {
    const all = Object.entries({ search_path: this.searchPath, role: this.role })
    const assignments = all.filter((pair): pair is [string, string] => pair[1] !== undefined)
    return step(assigningSql(assignments.length), assignments.flat())
  }
}

export const scopeOf = (settings: RequestSettings | undefined): Scope | undefined => {
  const [role, searchPath] = [settings?.values.get("role"), settings?.values.get("search_path")]
  return role === undefined && searchPath === undefined ? undefined : new Scope(role, searchPath)
}

const leavesPlansAlone = /\.|^(role|search_path|application_name|timezone|(statement|lock)_timeout)$/

/** Any other setting may change how a statement is parsed or planned, which a prepared one would not notice. */
export const allowsPrepared = (settings: RequestSettings | undefined): boolean =>
  !settings || [...settings.values.keys()].every((name) => leavesPlansAlone.test(name))
