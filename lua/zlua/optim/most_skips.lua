-- The steps in a row that an optimizer may skip. float16 may need 16 to bring its loss scale down to 1.
return 20
