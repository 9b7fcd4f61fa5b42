export { QueryError } from "../QueryError.js"
export * as MysqlPool from "./MysqlPool.js"
