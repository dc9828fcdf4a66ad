"""Teachers for distillation.

A teacher is `live.LiveTeacher`, one checkpoint or several run beside the student, or `saved.SavedTeacher`, a folder
that `saving.save_teacher` wrote. `teacher.Teacher` says what the criterion and the trainer ask of both.
"""
