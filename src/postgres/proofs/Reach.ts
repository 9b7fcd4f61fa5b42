import type { TextRow } from "../../session/Wire.js"
import { words } from "../../sqltext/tokens.js"
import type { Step } from "../protocol/Request.js"
import {
  asking,
  FIRST_USER_ID,
  FUNCTIONS,
  idsIn,
  MOST_ROWS,
  OPERATORS,
  RELATIONS,
  type Rows,
  SCHEMAS,
  TYPES,
  UNNAMED_CODE
} from "./catalog.js"
import { type Effect, effectOfBuiltIn, effectOfExtension } from "./compiledFunctions.js"
import { type Code, readCode } from "./readCode.js"

/** A statement that reaches more is not worth a guard, which would have to look at them all. */
const MOST_RELATIONS = 200

/** Keywords such as IN, BETWEEN and LIKE stand for these. */
const IMPLIED_OPERATORS = "= <> <= >= !~~* !~*"

/** Keywords, which no type is called. */
const beforeBracket = words(
  "and any array cast coalesce exists from greatest in least not nullif or select then values when where"
)

const addAll = <A>(set: Set<A>, members: Iterable<A>): void => {
  for (const member of members) set.add(member)
}

/**
 * All that one statement can reach: tables, views, policies, triggers, defaults, types, operators and functions. A name
 * stands for every object that has it, in any schema and with any arguments, so the pool never guesses which is meant.
 */
export class Reach {
  readonly relations = new Map<number, string>()
  /** The names under which a new or replaced object would change what the statement does. */
  readonly watched = { functions: new Set<string>(), relations: new Set<string>(), types: new Set<string>() }
  readonly effects = new Set<Effect>()
  readonly views = new Set<number>()
  /** What a plan depends on a right to: tables with row-level security, their policies' roles, and what is named or inlined. */
  readonly secured = {
    tables: new Set<number>(),
    roles: new Set<number>(),
    schemas: new Set<number>(),
    functions: new Set<number>()
  }

  /** It reaches an enum, or an extension's type. */
  hasOwnType = false

  private hasFoldedValue = false
  private readonly names = new Set<string>()
  private readonly ids = new Set<number>()
  private readonly writtenIds = new Set<number>()
  private readonly writtenNames = new Set<string>()
  private readonly functionNames = new Set<string>()
  private readonly typeNames = new Set<string>()
  private readonly operators = new Set([IMPLIED_OPERATORS])
  private setsForSession = false

  constructor(private readonly statement: Code) {
    this.addCode(statement)
    addAll(this.typeNames, statement.types)
  }

  /** `locks` are those that the server took to parse the statement: each relation's id, and the mode. */
  addLocks(locks: ReadonlyArray<TextRow>): void {
    for (const [id, mode] of locks) {
      this.ids.add(Number(id))
      if (mode === "RowExclusiveLock") this.writtenIds.add(Number(id))
      if (mode !== "AccessShareLock") this.effects.add("writes")
    }
  }

  /**
   * Asks the catalog about all that is known so far, and not only what is new, so that the last answers are of one instant.
   * `addAnswers` gives false if something there may change the session.
   */
  question(): { readonly steps: ReadonlyArray<Step>; readonly addAnswers: () => boolean } {
    const ids = [...this.ids]
    const [relations, functions, types, schemas, others]: [Rows, Rows, Rows, Rows, Rows] = [[], [], [], [], []]
    const steps = [
      asking(relations, RELATIONS, ids, [...this.watched.relations]),
      asking(functions, FUNCTIONS, ids, [...this.functionNames]),
      asking(types, TYPES, ids, [...this.typeNames]),
      asking(schemas, SCHEMAS, [...this.names]),
      asking(others, OPERATORS, ids, [...this.operators].join(" ")),
      asking(others, UNNAMED_CODE)
    ]
    const addAnswers = (): boolean => {
      for (const [reached] of others) addAll(this.ids, idsIn(reached))
      for (const [id] of schemas) this.secured.schemas.add(Number(id))
      return (
        relations.length <= MOST_RELATIONS &&
        Math.max(functions.length, types.length) < MOST_ROWS &&
        relations.every((row) => this.addRelation(row)) &&
        functions.every((row) => this.addFunction(row)) &&
        types.every((row) => this.addType(row))
      )
    }
    return { steps, addAnswers }
  }

  /**
   * A plan of it may have something built in that a later run would not have. Which policies apply behind a view depends on
   * the view's owner, whose roles the guard does not watch.
   */
  get mayFreeze(): boolean {
    return this.hasFoldedValue || (this.views.size > 0 && this.secured.tables.size > 0)
  }

  /** Grows whenever there is more to ask about. */
  get size(): number {
    const { ids, writtenIds, writtenNames, functionNames, typeNames, operators, watched } = this
    const sets = [ids, writtenIds, writtenNames, functionNames, typeNames, operators, watched.relations]
    return sets.reduce((sum, { size }) => sum + size, Number(this.setsForSession))
  }

  private addCode(code: Code): void {
    addAll(this.names, code.names)
    addAll(this.functionNames, [...code.calls, ...code.fields])
    this.operators.add(code.operators)
    this.setsForSession ||= code.setsForSession
    this.hasFoldedValue ||= code.hasOpenLiteral
  }

  private addRelation(row: TextRow): boolean {
    const [id, name, canRead, reads, canWrite, writes, writesOn, hasIdentity, isView, roles] = row
    if (isView === "t") this.views.add(Number(id))
    if (roles !== null) this.secured.tables.add(Number(id))
    // 0 stands for PUBLIC.
    addAll(this.secured.roles, roles?.match(/[1-9]\d*/g)?.map(Number) ?? [])
    this.relations.set(Number(id), name!)
    addAll(this.ids, idsIn(reads))
    if (!this.writtenIds.has(Number(id)) && !this.writtenNames.has(name!)) return canRead === "t"
    addAll(this.ids, idsIn(writes))
    addAll(this.writtenIds, idsIn(writesOn))
    if (hasIdentity === "t") this.effects.add("draws")
    return canRead === "t" && canWrite === "t"
  }

  private addFunction([id, name, language, volatility, source, reached]: TextRow): boolean {
    const isBuiltIn = Number(id) < FIRST_USER_ID
    const isCompiled = isBuiltIn || language === "c" || language === "internal"
    if (!isCompiled || this.statement.calls.has(name!)) this.watched.functions.add(name!)
    // A call can come to mean a cast, if a new type takes its name.
    if (this.statement.calls.has(name!)) this.watched.types.add(name!)
    addAll(this.ids, idsIn(reached))
    if (language === "aggregate") return true
    if (!isCompiled) {
      // The planner calls an IMMUTABLE function once, and keeps the result. Its author may have been wrong about that.
      this.hasFoldedValue ||= volatility === "i"
      if (language === "sql") this.secured.functions.add(Number(id))
      return (language === "sql" || language === "plpgsql") && this.addBody(readCode(source!, language), reached!)
    }
    // A parse tree does not show whether its `set_config` ends with the transaction.
    const setsLocally = name === "set_config" && !this.setsForSession && !this.ids.has(Number(id))
    const effect = !isBuiltIn
      ? effectOfExtension(source!, volatility!)
      : setsLocally
        ? "writes"
        : effectOfBuiltIn(name!, volatility!)
    if (effect) this.effects.add(effect)
    return effect !== undefined
  }

  /** A body is kept either as text or as a parse tree. If it writes, it is taken to write every table that it names. */
  private addBody(body: Code | undefined, tree: string): boolean {
    if (!body) return false
    this.addCode(body)
    addAll(this.watched.functions, [...body.calls, ...body.fields])
    for (const name of body.calls) if (!beforeBracket.has(name)) this.watched.types.add(name)
    addAll(this.typeNames, body.names)
    // The server has not parsed the body, so it may name something that does not exist yet.
    if (body.hasTable) addAll(this.watched.relations, body.names)
    if (body.hasRareType) addAll(this.watched.types, body.names)
    const writes = body.writes || /:commandType (?!1 )|:hasForUpdate true/.test(tree)
    if (!writes) return true
    this.effects.add("writes")
    addAll(this.writtenNames, body.names)
    addAll(this.writtenIds, idsIn(tree))
    return true
  }

  private addType([, name, kind, reached]: TextRow): boolean {
    this.hasOwnType ||= kind !== "c"
    if (this.typeNames.has(name!)) this.watched.types.add(name!)
    addAll(this.ids, idsIn(reached))
    // Base, composite and enum types. Domains and ranges run code.
    return kind === "b" || kind === "c" || kind === "e"
  }
}
